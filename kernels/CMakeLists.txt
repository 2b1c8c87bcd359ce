genscope_library(kernels
    SOURCES cpu/attention.cpp cpu/linear.cpp cpu/linear_streaming.cpp cpu/linear_tiled.cpp cpu/pointwise.cpp cpu/ssm.cpp
        cpu/read_ahead.cpp cpu/summaries.cpp cpu/targets.cpp cpu/threads.cpp cuda/host.cpp
    PRIVATE genscope::base deps::hwy Threads::Threads)
# Highway has each file include itself once for each instruction set.
set_target_properties(genscope_kernels PROPERTIES UNITY_BUILD OFF)
# SSE4, AVX2 and AVX-512, or NEON. The kernels keep arrays of vectors, which SVE's sizeless ones cannot form.
target_compile_definitions(genscope_kernels PRIVATE HWY_WANT_SSE4
    "HWY_DISABLED_TARGETS=(HWY_SVE|HWY_SVE2|HWY_SVE_256|HWY_SVE2_128)")

if(GENSCOPE_HAS_NVCC)
    # The CUDA runtime opens the driver on first use, so the programs start without one.
    genscope_library(cuda_kernels SOURCES cuda/launch.cu PRIVATE genscope::base ${GENSCOPE_SHARED_CUDART})
    target_link_libraries(genscope_kernels PUBLIC genscope::cuda_kernels)
    target_compile_definitions(genscope_kernels PUBLIC GENSCOPE_CUDA_KERNELS)
endif()
