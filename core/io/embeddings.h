#pragma once

#include <optional>
#include <string>
#include <vector>

#include "core/base/error.h"
#include "core/trace/records.h"

namespace genscope {

/// A file, and the tensor to take from it.
struct EmbeddingSource {
    Path file;
    std::optional<std::string> key;

    /// From FILE[:KEY]. Names and keys may hold colons: the longest prefix that exists is the file.
    static EmbeddingSource parse(const std::string& text);
};

/// Several tensors in the file would do, or one would if it were transposed. The window offers `keys` as a choice.
class AmbiguousEmbeddings : public InputError {
public:
    AmbiguousEmbeddings(const Path& file, const std::string& cause, std::vector<std::string> fitting)
        : InputError(file, cause), keys(std::move(fitting)) {}

    std::vector<std::string> keys;
};

struct TensorSummary {
    std::string key;  // empty for a file's one bare tensor
    std::string typeName;
    Shape shape;
    std::string whyUnfit;  // empty if it is rows of the model's width
};

/// What a file holds, by key. A matrix whose transpose would fit is listed once more, transposed, as KEY.T.
std::vector<TensorSummary> listTensors(const Path& file, int64_t width);

/// Reads rows of `width` values from any file that `readTensorFile` knows. The key is one that `listTensors` gives.
Segment readEmbeddings(const EmbeddingSource& source, int64_t width);

}  // namespace genscope
