# Plain programs, for a GPU host that has no Qt. They exit 77 where there is no GPU.
add_executable(gpu-check gpu_check.cpp)
target_link_libraries(gpu-check PRIVATE genscope::generate)
add_test(NAME gpu COMMAND gpu-check)
set_tests_properties(gpu PROPERTIES SKIP_RETURN_CODE 77)
# The same checks with a simulated device in the GPU's place, so that they cannot rot unseen. .ci/full has the rest.
add_test(NAME gpu-check-itself
    COMMAND sh -c [[rm -rf pack && "$0" --pack pack --build "$1" && pack/packaging/gpu-check.sh --python "$2" --cpu engine]]
        ${PROJECT_SOURCE_DIR}/packaging/gpu-check.sh ${PROJECT_BINARY_DIR} ${GENSCOPE_PYTHON})
set_tests_properties(gpu-check-itself PROPERTIES FIXTURES_REQUIRED fixtures)

if(NOT GENSCOPE_HAS_NVCC)
    set(lack "nvcc was not found")
elseif(NOT GENSCOPE_SHARED_CUDART)
    set(lack "this torch has no CUDA runtime that fits nvcc")
else()
    # It bears the driver's name, so that once it is preloaded it is also what opening the driver gives.
    add_library(cuda-stand-in MODULE runtime/kernels.cpp runtime/libraries.cpp runtime/machine.cpp runtime/memory.cpp)
    target_include_directories(cuda-stand-in PRIVATE ${PROJECT_SOURCE_DIR})
    target_include_directories(cuda-stand-in SYSTEM PRIVATE ${CMAKE_CUDA_TOOLKIT_INCLUDE_DIRECTORIES})
    target_link_options(cuda-stand-in PRIVATE LINKER:-soname,libcuda.so.1)
endif()

foreach(subject engine limits recorder)
    if(DEFINED lack)
        add_test(NAME stand-in-${subject} COMMAND ${CMAKE_COMMAND} -E echo "Skipped: ${lack}.")
        set_tests_properties(stand-in-${subject} PROPERTIES SKIP_REGULAR_EXPRESSION Skipped)
    else()
        add_test(NAME stand-in-${subject}
            COMMAND ${GENSCOPE_PYTHON} -m pytest -q ${CMAKE_CURRENT_SOURCE_DIR}/test_${subject}.py)
        set_tests_properties(stand-in-${subject} PROPERTIES ENVIRONMENT "GENSCOPE_BUILD=${PROJECT_BINARY_DIR}")
    endif()
endforeach()
