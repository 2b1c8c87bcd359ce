#pragma once

#include <memory>
#include <string_view>

#include "core/base/error.h"

namespace genscope {

/// A whole file, mapped read-only. Copies share the mapping.
class MappedFile {
public:
    /// Refuses, by name, what holds no content: a missing or empty file, a folder, a pipe, a Git LFS pointer.
    explicit MappedFile(Path path);

    const Path& path() const { return path_; }
    std::string_view bytes() const { return {static_cast<const char*>(mapping_.get()), size_}; }

    /// Keeps `bytes()` valid for as long as it is held.
    const std::shared_ptr<const void>& owner() const { return mapping_; }

private:
    Path path_;
    std::shared_ptr<const void> mapping_;
    size_t size_ = 0;
};

/// Whether anything has this name, a broken link included. Never throws.
bool isPresent(const Path& path);

}  // namespace genscope
