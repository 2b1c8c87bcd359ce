#include "core/io/embeddings.h"
#include "core/io/tensor_file.h"
#include "tests/fuzz/input_file.h"

using namespace genscope;

// The content picks the reader, so the seeds decide which one is fuzzed.
extern "C" int LLVMFuzzerTestOneInput(const std::uint8_t* data, size_t size) {
    return test::readAsFile(data, size, [](const Path& file) {
        constexpr int64_t kWidth = 32;
        constexpr int64_t kMostValues = 1 << 16;
        for (const auto& entry : readTensorFile(file, kWidth)) {
            const StoredTensor& tensor = entry.second;
            if (checkedCount(tensor.shape).value_or(0) > kMostValues) return;
            if (tensor.holdsFloats()) tensor.packed().toFloats();
        }
        for (const TensorSummary& tensor : listTensors(file, kWidth)) {
            if (tensor.whyUnfit.empty()) readEmbeddings({file, tensor.key}, kWidth);
        }
    });
}
