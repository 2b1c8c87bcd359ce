# The only files that include LibTorch. They see neither fmt nor spdlog: torch brings a newer fmt of its own.
add_library(genscope_torch OBJECT torch/ops.cpp torch/runtime.cpp)
target_include_directories(genscope_torch PRIVATE ${PROJECT_SOURCE_DIR})
target_link_libraries(genscope_torch PRIVATE deps::torch)

genscope_library(device
    SOURCES cpu_ops.cpp cuda_ops.cpp cuda_support.cpp cuda_trials.cpp device.cpp jobs.cpp ops.cpp readback.cpp
        tensor.cpp trials.cpp workspace.cpp
    PUBLIC genscope::base genscope::kernels
    PRIVATE genscope::target genscope_torch deps::torch_libraries ${CMAKE_DL_LIBS})
