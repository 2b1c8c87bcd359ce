#pragma once

#include <functional>
#include <string_view>

#include "core/base/error.h"

namespace genscope {

/// A private folder that goes, with all that is in it, when this does.
class ScratchFolder {
public:
    ScratchFolder();
    ~ScratchFolder();
    ScratchFolder(const ScratchFolder&) = delete;
    ScratchFolder& operator=(const ScratchFolder&) = delete;

    const Path& path() const { return path_; }

private:
    Path path_;
};

/// Writes beside `target` and then renames, so that a failure leaves an older file whole. Throws `InputError`.
void replaceFile(const Path& target, std::initializer_list<std::string_view> parts);

}  // namespace genscope
