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

inline constexpr std::filesystem::perms kOwnerOnly{0600};
inline constexpr std::filesystem::perms kByUmask{0666};

/// Makes an empty file with the mode of `like`, or if there is none, with `mode`. Throws `std::system_error`.
void createFile(const Path& path, const std::filesystem::file_status& like, std::filesystem::perms mode);

/// A file that is made beside its target and then takes its place, so that a failure leaves an older file whole. It
/// keeps that file's mode.
class Replacement {
public:
    /// `mode` is for a file that is new.
    explicit Replacement(const Path& target, std::filesystem::perms mode = kByUmask);
    ~Replacement();
    Replacement(const Replacement&) = delete;
    Replacement& operator=(const Replacement&) = delete;

    /// Makes `partial`, empty. Throws `std::system_error`.
    void create() const;
    /// Where to write.
    const Path& partial() const { return partial_; }
    /// With its links followed.
    const Path& target() const { return target_; }
    /// Waits for the disk, calls `beforeRenaming`, and renames. Throws `std::system_error`.
    void finish(const std::function<void()>& beforeRenaming = {}) const;

private:
    Path target_;
    Path partial_;
    std::filesystem::perms mode_;
};

/// All of them. False, with `errno`, if that fails.
bool writeTo(int descriptor, std::string_view bytes);

/// Writes a `Replacement`, or straight to a pipe or a device. Throws `InputError`.
void replaceFile(const Path& target, std::initializer_list<std::string_view> parts);

}  // namespace genscope
