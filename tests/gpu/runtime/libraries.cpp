#include "tests/gpu/runtime/machine.h"

// cuBLAS and cuDNN. The arguments that are not read are not declared, which the C calling convention allows.
extern "C" {

#define SUCCEEDS(name) \
    int name() {       \
        return 0;      \
    }
#define MULTIPLIES(name)                                                          \
    int name() {                                                                  \
        constexpr int kExecutionFailed = 13;                                      \
        return standin::enqueue("product") == cudaSuccess ? 0 : kExecutionFailed; \
    }

int cublasCreate_v2(void** handle) {
    *handle = new char;
    return 0;
}

int cublasGetMathMode(void*, int* mode) {
    return *mode = 0;
}

int cublasGetPointerMode_v2(void*, int* mode) {
    return *mode = 0;
}

int cublasLtMatmulAlgoGetHeuristic(void*, void*, void*, void*, void*, void*, void*, int, void*, int* found) {
    *found = 1;
    return 0;
}

SUCCEEDS(cublasDestroy_v2)
SUCCEEDS(cublasSetMathMode)
SUCCEEDS(cublasSetPointerMode_v2)
SUCCEEDS(cublasSetStream_v2)
SUCCEEDS(cublasSetWorkspace_v2)

MULTIPLIES(cublasDdot_v2)
MULTIPLIES(cublasDgemmStridedBatched)
MULTIPLIES(cublasDgemm_v2)
MULTIPLIES(cublasDgemv_v2)
MULTIPLIES(cublasDotEx)
MULTIPLIES(cublasGemmEx)
MULTIPLIES(cublasGemmStridedBatchedEx)
MULTIPLIES(cublasLtMatmul)
MULTIPLIES(cublasSdot_v2)
MULTIPLIES(cublasSgemmEx)
MULTIPLIES(cublasSgemmStridedBatched)
MULTIPLIES(cublasSgemm_v2)
MULTIPLIES(cublasSgemv_v2)

/// It only notes that it was reached, and fails.
int cudnnCreate() {
    constexpr int kNotInitialized = 1001;
    standin::report("cudnn");
    return kNotInitialized;
}
}
