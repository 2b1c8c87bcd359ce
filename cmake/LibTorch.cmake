# LibTorch comes from a Python's torch wheel. find_package(Torch) is no use: it aborts without a CUDA Toolkit.
set(GENSCOPE_PYTHON ${PROJECT_SOURCE_DIR}/build/venv/bin/python CACHE FILEPATH "The Python whose torch is linked")

execute_process(
    COMMAND ${GENSCOPE_PYTHON} -c "import importlib.util as u; print(u.find_spec('torch').submodule_search_locations[0])"
    OUTPUT_VARIABLE torch_root OUTPUT_STRIP_TRAILING_WHITESPACE ERROR_QUIET)
if(NOT EXISTS "${torch_root}/lib/libtorch_cpu.so")
    message(FATAL_ERROR "${GENSCOPE_PYTHON} has no torch. Run packaging/setup.sh, or set GENSCOPE_PYTHON.")
endif()

file(STRINGS ${torch_root}/version.py torch_version REGEX "^__version__")
string(REGEX MATCH "[0-9][^'\"]*" torch_full_version "${torch_version}")
string(REGEX MATCH "[0-9]+\\.[0-9]+\\.[0-9]+" torch_version "${torch_version}")
if(torch_version VERSION_LESS 2.11)
    message(FATAL_ERROR "${GENSCOPE_PYTHON} has torch ${torch_version}; genscope needs 2.11 or later.")
endif()
message(STATUS "LibTorch ${torch_version}: ${torch_root}")

# Our kernels share the CUDA runtime that LibTorch loads, if it is of nvcc's major version and no older. Otherwise they
# bring nvcc's own, statically.
set(GENSCOPE_SHARED_CUDART "")
file(STRINGS ${torch_root}/version.py torch_cuda REGEX "^cuda")
string(REGEX MATCH "[0-9]+\\.[0-9]+" torch_cuda "${torch_cuda}")
if(GENSCOPE_HAS_NVCC AND torch_cuda)
    string(REGEX MATCH "^([0-9]+)\\.[0-9]+" nvcc_cuda ${CMAKE_CUDA_COMPILER_VERSION})
    set(runtime libcudart.so.${CMAKE_MATCH_1})
    execute_process(COMMAND ldd ${torch_root}/lib/libtorch_cpu.so OUTPUT_VARIABLE listing)
    if(nvcc_cuda VERSION_LESS_EQUAL torch_cuda AND listing MATCHES "${runtime} => (/[^\n]*) \\(")
        cmake_path(SET GENSCOPE_SHARED_CUDART NORMALIZE "${CMAKE_MATCH_1}")
        set(CMAKE_CUDA_RUNTIME_LIBRARY None)
    endif()
endif()

# libtorch_cuda is not linked: core/engine/device loads it on machines that have a driver.
add_library(deps::torch_libraries INTERFACE IMPORTED)
target_link_libraries(deps::torch_libraries INTERFACE ${torch_root}/lib/libtorch_cpu.so ${torch_root}/lib/libc10.so)

add_library(deps::torch INTERFACE IMPORTED)
target_include_directories(deps::torch INTERFACE ${torch_root}/include)
target_compile_definitions(deps::torch INTERFACE
    GENSCOPE_TORCH_VERSION="${torch_version}" GENSCOPE_TORCH_FULL_VERSION="${torch_full_version}"
    GENSCOPE_TORCH_CUDA="${torch_cuda}" GENSCOPE_TORCH_LIBRARIES="${torch_root}/lib")
