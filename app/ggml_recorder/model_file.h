#pragma once

#include <map>
#include <optional>
#include <string>
#include <vector>

#include "core/base/error.h"

namespace genscope::ggml {

/// What llama.cpp has read from the header of a model's file.
struct ModelFile {
    Path path;
    std::map<std::string, std::string> settings;  // its single values, as JSON
    std::vector<std::string> tokens;

    /// Nothing for an adapter, a projector or a later part of a split model.
    static std::optional<ModelFile> read(const char* path, const void* header);

    std::string text(const std::string& key) const;
    /// A key that starts with a dot follows the architecture.
    std::optional<int64_t> integer(const std::string& key) const;
    /// The bytes that a token stands for.
    std::optional<std::string> piece(int64_t id) const;
};

}  // namespace genscope::ggml
