#include "core/base/scratch.h"

#include <cstdlib>

#include <fcntl.h>
#include <unistd.h>

namespace genscope {
namespace {

std::string lastError() {
    return std::generic_category().message(errno);
}

bool writeAll(int descriptor, std::initializer_list<std::string_view> parts) {
    for (std::string_view rest : parts) {
        while (!rest.empty()) {
            const ssize_t written = ::write(descriptor, rest.data(), rest.size());
            if (written < 0 && errno != EINTR) return false;
            rest.remove_prefix(std::max<ssize_t>(written, 0));
        }
    }
    return true;
}

}  // namespace

ScratchFolder::ScratchFolder() {
    std::error_code ignored;
    const Path parent = std::filesystem::temp_directory_path(ignored);
    std::string name = ((parent.empty() ? "/tmp" : parent) / "genscope-XXXXXX").string();
    if (::mkdtemp(name.data()) == nullptr) throw InputError(name, "a scratch folder cannot be made: " + lastError());
    path_ = name;
}

ScratchFolder::~ScratchFolder() {
    std::error_code ignored;
    std::filesystem::remove_all(path_, ignored);
}

void replaceFile(const Path& target, std::initializer_list<std::string_view> parts) {
    std::error_code ignored;
    // A pipe or a device is written to, and never replaced.
    const bool isStream = std::filesystem::is_other(target, ignored);
    const Path real = std::filesystem::is_symlink(target, ignored) && !isStream
                          ? std::filesystem::weakly_canonical(target, ignored)
                          : target;
    const Path partial = isStream ? target : Path(real).concat("." + std::to_string(::getpid()) + ".partial");
    const int descriptor = ::open(partial.c_str(), O_WRONLY | O_CREAT | O_TRUNC | O_CLOEXEC, 0666);
    const bool done = descriptor >= 0 && writeAll(descriptor, parts) &&
                      (isStream || (::fsync(descriptor) == 0 && ::rename(partial.c_str(), real.c_str()) == 0));
    const std::string cause = lastError();
    if (descriptor >= 0) ::close(descriptor);
    if (done) return;
    if (!isStream) std::filesystem::remove(partial, ignored);
    throw InputError(target, "it cannot be written: " + cause);
}

}  // namespace genscope
