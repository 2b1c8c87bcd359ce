#pragma once

#include <memory>
#include <string_view>

#include "core/base/error.h"

namespace genscope {

struct Mapping;

/// Tells whether a file has been written to since it was mapped. It does not keep the mapping alive.
class FileWatch {
public:
    explicit FileWatch(std::weak_ptr<const Mapping> mapping) : mapping_(std::move(mapping)) {}

    /// Throws `InputError` if bytes that are still mapped may have changed. Renaming another file over it changes none.
    void requireUnchanged() const;

private:
    std::weak_ptr<const Mapping> mapping_;
};

/// A whole file, mapped read-only. Copies share the mapping.
class MappedFile {
public:
    /// Refuses, by name, what holds no content: a missing or empty file, a folder, a pipe, a Git LFS pointer.
    explicit MappedFile(Path path);

    const Path& path() const;
    std::string_view bytes() const;

    /// Keeps `bytes()` valid for as long as it is held.
    std::shared_ptr<const void> owner() const { return mapping_; }

    /// For a mapping that lives long. If the file is then cut short, its bytes read as zeros and raise no SIGBUS, so
    /// ask the watch before trusting what was computed from them.
    FileWatch watch() const;

private:
    std::shared_ptr<Mapping> mapping_;
};

/// 16 hexadecimal digits that tell one large file from another, from its size, its start and samples of the rest.
std::string sampleDigestOf(const Path& path);

/// Whether anything has this name, a broken link included. Never throws.
bool isPresent(const Path& path);

}  // namespace genscope
