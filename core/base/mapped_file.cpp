#include "core/base/mapped_file.h"

#include <array>
#include <atomic>
#include <bit>
#include <cerrno>
#include <csignal>
#include <cstring>
#include <mutex>
#include <system_error>
#include <utility>

#include <fcntl.h>
#include <fmt/format.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

namespace genscope {

struct Mapping {
    Mapping(Path file, const struct stat& before) : path(std::move(file)), status(before) {}
    Mapping(const Mapping&) = delete;
    Mapping& operator=(const Mapping&) = delete;

    ~Mapping() {
        if (slot != nullptr) *slot = nullptr;
        if (address != MAP_FAILED) ::munmap(address, status.st_size);
    }

    Path path;
    struct stat status;
    void* address = MAP_FAILED;
    std::atomic<Mapping*>* slot = nullptr;  // in `watched`
    std::atomic<bool> isLost = false;
};

namespace {

// A signal handler can neither lock nor allocate, hence the fixed table.
std::array<std::atomic<Mapping*>, 4096> watched;
struct sigaction earlierAction;

void onBusError(int number, siginfo_t* info, void* /*context*/) {
    for (Mapping* mapping : watched) {
        if (mapping == nullptr || info->si_code != BUS_ADRERR) continue;
        const auto size = static_cast<size_t>(mapping->status.st_size);
        if (reinterpret_cast<std::uintptr_t>(info->si_addr) - reinterpret_cast<std::uintptr_t>(mapping->address) >=
            size)
            continue;
        mapping->isLost = true;
        if (::mmap(mapping->address, size, PROT_READ, MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED, -1, 0) != MAP_FAILED)
            return;
    }
    ::sigaction(number, &earlierAction, nullptr);
    ::raise(number);
}

void handleBusErrors() {
    struct sigaction action{};
    action.sa_sigaction = onBusError;
    action.sa_flags = SA_SIGINFO;
    ::sigaction(SIGBUS, &action, &earlierAction);
}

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

void FileWatch::requireUnchanged() const {
    const auto mapping = mapping_.lock();
    if (!mapping) return;
    const struct stat& then = mapping->status;
    struct stat now{};
    const bool isSameFile =
        ::stat(mapping->path.c_str(), &now) == 0 && now.st_dev == then.st_dev && now.st_ino == then.st_ino;
    const bool isAsItWas = now.st_size == then.st_size && now.st_mtim.tv_sec == then.st_mtim.tv_sec &&
                           now.st_mtim.tv_nsec == then.st_mtim.tv_nsec;
    if (mapping->isLost || (isSameFile && !isAsItWas)) {
        throw InputError(mapping->path,
                         "the file was overwritten while it was in use. Load it again, or work on a copy of it");
    }
}

MappedFile::MappedFile(Path path) {
    // Without O_NONBLOCK, opening a pipe waits for a writer.
    const Descriptor file{::open(path.c_str(), O_RDONLY | O_CLOEXEC | O_NONBLOCK)};
    struct stat status{};
    if (file.number < 0 || ::fstat(file.number, &status) != 0) failWithErrno(path);
    if (S_ISDIR(status.st_mode)) throw InputError(path, "it is a folder, not a file");
    if (!S_ISREG(status.st_mode)) throw InputError(path, "it is a pipe or a device, not a file");
    if (status.st_size == 0) throw InputError(path, "the file is empty");

    mapping_ = std::make_shared<Mapping>(std::move(path), status);
    mapping_->address = ::mmap(nullptr, status.st_size, PROT_READ, MAP_PRIVATE, file.number, 0);
    if (mapping_->address == MAP_FAILED) failWithErrno(mapping_->path);

    if (bytes().starts_with("version https://git-lfs")) {
        throw InputError(mapping_->path,
                         "it is a Git LFS pointer, not the file itself; run `git lfs pull` in its repository");
    }
}

const Path& MappedFile::path() const {
    return mapping_->path;
}

std::string_view MappedFile::bytes() const {
    return {static_cast<const char*>(mapping_->address), static_cast<size_t>(mapping_->status.st_size)};
}

FileWatch MappedFile::watch() const {
    static std::once_flag once;
    std::call_once(once, handleBusErrors);
    for (std::atomic<Mapping*>& slot : watched) {
        if (mapping_->slot != nullptr) break;
        if (Mapping* vacant = nullptr; slot.compare_exchange_strong(vacant, mapping_.get())) mapping_->slot = &slot;
    }
    return FileWatch(mapping_);
}

std::string sampleDigestOf(const Path& path) {
    constexpr size_t kStart = 1 << 24;  // a model's settings and vocabulary
    constexpr size_t kSamples = 1024;
    constexpr size_t kSampled = 64;
    const MappedFile file(path);
    const std::string_view bytes = file.bytes();
    std::uint64_t digest = bytes.size();
    const auto add = [&](std::string_view part) {
        for (size_t at = 0; at + 8 <= part.size(); at += 8) {
            std::uint64_t word = 0;
            std::memcpy(&word, &part[at], sizeof word);
            digest = std::rotl((digest ^ word) * 0x9E3779B97F4A7C15U, 29);
        }
    };
    add(bytes.substr(0, kStart));
    for (size_t sample = 0; sample < kSamples; ++sample) add(bytes.substr(bytes.size() / kSamples * sample, kSampled));
    return fmt::format("{:016x}", digest);
}

bool isPresent(const Path& path) {
    std::error_code ignored;
    return std::filesystem::exists(std::filesystem::symlink_status(path, ignored));
}

}  // namespace genscope
