genscope_library(kernels SOURCES cpu/summaries.cpp)

if(GENSCOPE_HAS_NVCC)
    # The CUDA runtime is linked statically and opens the driver on first use, so the programs start without one.
    genscope_library(cuda_kernels SOURCES cuda/summaries.cu)
    target_link_libraries(genscope_kernels PUBLIC genscope::cuda_kernels)
    target_compile_definitions(genscope_kernels PUBLIC GENSCOPE_CUDA_KERNELS)
endif()
