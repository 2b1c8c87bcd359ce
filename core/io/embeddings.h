#pragma once

#include <optional>
#include <string>
#include <vector>

#include "core/base/error.h"
#include "core/trace/session_info.h"

namespace genscope {

/// A file, and the tensor to take from it.
struct EmbeddingSource {
    Path file;
    std::optional<std::string> key;

    /// From FILE[:KEY]. Names and keys may hold colons: the longest prefix that exists is the file.
    static EmbeddingSource parse(const std::string& text);
};

/// Several tensors in the file would do. The window offers `keys` as a choice.
class AmbiguousEmbeddings : public InputError {
public:
    AmbiguousEmbeddings(const Path& file, const std::string& cause, std::vector<std::string> fitting)
        : InputError(file, cause), keys(std::move(fitting)) {}

    std::vector<std::string> keys;
};

/// Reads rows of `width` values from a .npy, .npz, .safetensors or .pt file, going by its content and not its name.
Segment readEmbeddings(const EmbeddingSource& source, int64_t width);

}  // namespace genscope
