#include "core/base/scratch.h"

#include <algorithm>
#include <cstdlib>

#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

namespace genscope {
namespace {

/// Opens the file for `use`, which says whether it succeeded. Throws `std::system_error`.
template <typename Use>
void withFile(const Path& path, int flags, Use use, std::filesystem::perms mode = kByUmask) {
    const int descriptor = ::open(path.c_str(), flags | O_CLOEXEC, static_cast<mode_t>(mode));
    const bool done = descriptor >= 0 && use(descriptor);
    const std::error_code error(errno, std::generic_category());
    if (descriptor >= 0) ::close(descriptor);
    if (!done) throw std::system_error(error);
}

void writeAll(const Path& path, std::initializer_list<std::string_view> parts) {
    withFile(path, O_WRONLY | O_CREAT | O_TRUNC, [&](int descriptor) {
        return std::ranges::all_of(parts, [&](std::string_view part) { return writeTo(descriptor, part); });
    });
}

Path behindLinks(const Path& path) {
    std::error_code ignored;
    const Path real =
        std::filesystem::is_symlink(path, ignored) ? std::filesystem::weakly_canonical(path, ignored) : "";
    return std::filesystem::absolute(real.empty() ? path : real, ignored);
}

}  // namespace

bool writeTo(int descriptor, std::string_view bytes) {
    while (!bytes.empty()) {
        const ssize_t written = ::write(descriptor, bytes.data(), bytes.size());
        if (written < 0 && errno != EINTR) return false;
        bytes.remove_prefix(std::max<ssize_t>(written, 0));
    }
    return true;
}

ScratchFolder::ScratchFolder() {
    std::error_code ignored;
    const Path parent = std::filesystem::temp_directory_path(ignored);
    std::string name = ((parent.empty() ? "/tmp" : parent) / "genscope-XXXXXX").string();
    if (::mkdtemp(name.data()) == nullptr)
        throw InputError(name, "a scratch folder cannot be made: " + std::generic_category().message(errno));
    path_ = name;
}

ScratchFolder::~ScratchFolder() {
    std::error_code ignored;
    std::filesystem::remove_all(path_, ignored);
}

void createFile(const Path& path, const std::filesystem::file_status& like, std::filesystem::perms mode) {
    const bool isRewritten = std::filesystem::is_regular_file(like);
    const auto keepMode = [&](int descriptor) {
        // Its owner has yet to write it. Some file systems have no modes.
        if (isRewritten) ::fchmod(descriptor, static_cast<mode_t>(like.permissions() | kOwnerOnly));
        return true;
    };
    withFile(path, O_WRONLY | O_CREAT | O_TRUNC, keepMode, isRewritten ? kOwnerOnly : mode);
}

Replacement::Replacement(const Path& target, std::filesystem::perms mode)
    : target_(behindLinks(target)),
      partial_(Path(target_).concat("." + std::to_string(::getpid()) + ".partial")),
      mode_(mode) {}

void Replacement::create() const {
    std::error_code ignored;
    createFile(partial_, std::filesystem::status(target_, ignored), mode_);
}

Replacement::~Replacement() {
    std::error_code ignored;
    std::filesystem::remove(partial_, ignored);
}

void Replacement::finish(const std::function<void()>& beforeRenaming) const {
    withFile(partial_, O_RDONLY, [](int descriptor) { return ::fsync(descriptor) == 0; });
    std::error_code ignored;
    if (const auto older = std::filesystem::status(target_, ignored); std::filesystem::is_regular_file(older))
        std::filesystem::permissions(partial_, older.permissions(), ignored);
    if (beforeRenaming) beforeRenaming();
    std::filesystem::rename(partial_, target_);
}

void replaceFile(const Path& target, std::initializer_list<std::string_view> parts) {
    try {
        if (std::error_code ignored; std::filesystem::is_other(target, ignored)) return writeAll(target, parts);
        const Replacement replacement(target);
        replacement.create();
        writeAll(replacement.partial(), parts);
        replacement.finish();
    } catch (const std::system_error& error) {
        throw InputError(target, "it cannot be written: " + error.code().message());
    }
}

}  // namespace genscope
