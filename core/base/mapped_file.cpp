#include "core/base/mapped_file.h"

#include <cerrno>
#include <system_error>
#include <utility>

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

namespace genscope {
namespace {

struct Descriptor {
    int number;

    ~Descriptor() {
        if (number >= 0) ::close(number);
    }
};

[[noreturn]] void failWithErrno(const Path& path) {
    const int code = errno;
    if (code == ENOENT) throw InputError(path, isPresent(path) ? "it is a link to a missing file" : "no such file");
    throw InputError(path, "cannot be read: " + std::generic_category().message(code));
}

}  // namespace

MappedFile::MappedFile(Path path) : path_(std::move(path)) {
    // Without O_NONBLOCK, opening a pipe waits for a writer.
    const Descriptor file{::open(path_.c_str(), O_RDONLY | O_CLOEXEC | O_NONBLOCK)};
    struct stat status{};
    if (file.number < 0 || ::fstat(file.number, &status) != 0) failWithErrno(path_);
    if (S_ISDIR(status.st_mode)) throw InputError(path_, "it is a folder, not a file");
    if (!S_ISREG(status.st_mode)) throw InputError(path_, "it is a pipe or a device, not a file");
    if (status.st_size == 0) throw InputError(path_, "the file is empty");

    size_ = static_cast<size_t>(status.st_size);
    void* address = ::mmap(nullptr, size_, PROT_READ, MAP_PRIVATE, file.number, 0);
    if (address == MAP_FAILED) failWithErrno(path_);
    mapping_ = std::shared_ptr<void>(address, [size = size_](void* mapped) { ::munmap(mapped, size); });

    if (bytes().starts_with("version https://git-lfs")) {
        throw InputError(path_, "it is a Git LFS pointer, not the file itself; run `git lfs pull` in its repository");
    }
}

bool isPresent(const Path& path) {
    std::error_code ignored;
    return std::filesystem::exists(std::filesystem::symlink_status(path, ignored));
}

}  // namespace genscope
