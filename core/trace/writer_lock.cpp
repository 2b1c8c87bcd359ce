#include "core/trace/writer_lock.h"

#include <array>
#include <fstream>
#include <sstream>

#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

namespace genscope {
namespace {

// F_OFD_GETLK and F_OFD_SETLK, which the wheel's old glibc has no names for. Such a lock belongs to one descriptor,
// where an ordinary one is lost when the process closes any descriptor of the file.
constexpr int kTestLock = 36;
constexpr int kSetLock = 37;

/// Containers have their own host names, and share this.
const std::string& bootId() {
    static const std::string id = [] {
        std::string line;
        std::ifstream("/proc/sys/kernel/random/boot_id") >> line;
        return line;
    }();
    return id;
}

std::string hostName() {
    std::array<char, 256> name{};
    ::gethostname(name.data(), name.size() - 1);
    return name.data();
}

/// A lock starts with a line that is a boot id, or is blank where there is none.
bool isLockOrNothing(const Path& path) {
    constexpr size_t kIdLength = 36;
    std::error_code ignored;
    if (!std::filesystem::is_regular_file(path, ignored)) return !std::filesystem::exists(path, ignored);
    std::string start(kIdLength + 1, '\0');
    std::ifstream file(path);
    const bool isEmpty = file.read(start.data(), std::ssize(start)).gcount() == 0;
    return isEmpty || (bootId().empty() && start.starts_with('\n')) ||
           (start.find_first_not_of("0123456789abcdef-") == kIdLength && start.ends_with('\n'));
}

bool isStillNamed(int descriptor, const Path& path) {
    struct stat held{};
    struct stat named{};
    return ::fstat(descriptor, &held) == 0 && ::stat(path.c_str(), &named) == 0 && held.st_ino == named.st_ino;
}

}  // namespace

WriterLock::WriterLock(const Path& trace) : path_(std::filesystem::absolute(trace).concat("-lock")) {
    if (!isLockOrNothing(path_))
        throw InputError(path_,
                         "genscope needs this name for the trace but did not write this file, so it is left alone");
    for (int triesLeft = 3;; --triesLeft) {
        descriptor_ = ::open(path_.c_str(), O_RDWR | O_CREAT | O_CLOEXEC | O_NOFOLLOW, 0666);
        if (descriptor_ < 0) throw InputError(trace, "it cannot be written: " + std::generic_category().message(errno));
        struct flock whole{.l_type = F_WRLCK};
        // Any other error is that of a file system without such locks.
        const bool isTaken = ::fcntl(descriptor_, kSetLock, &whole) != 0 && (errno == EAGAIN || errno == EACCES);
        // The last writer may have removed the file since it was opened.
        if (!isTaken && (isStillNamed(descriptor_, path_) || triesLeft == 0)) break;
        ::close(descriptor_);
        if (isTaken) throw InputError(trace, "another run is writing it; wait for that to end, or choose another name");
    }
    const std::string machine = bootId() + "\n" + hostName() + "\n";
    // A disk too full for this is reported by whatever writes the trace.
    if (::ftruncate(descriptor_, 0) == 0) std::ignore = ::write(descriptor_, machine.data(), machine.size());
}

WriterLock::~WriterLock() {
    if (isStillNamed(descriptor_, path_)) ::unlink(path_.c_str());
    ::close(descriptor_);
}

LastWriter lastWriterOf(const Path& trace) {
    const int descriptor = ::open(sideFile(trace, "-lock").c_str(), O_RDONLY | O_CLOEXEC | O_NONBLOCK | O_NOFOLLOW);
    if (descriptor < 0) return {};
    struct flock whole{.l_type = F_WRLCK};
    LastWriter writer{.isRunning = ::fcntl(descriptor, kTestLock, &whole) != 0 || whole.l_type != F_UNLCK};
    std::array<char, 256> text{};
    std::ignore = ::read(descriptor, text.data(), text.size() - 1);
    ::close(descriptor);
    std::istringstream lines(text.data());
    std::string boot;
    std::getline(std::getline(lines, boot), writer.host);
    writer.isElsewhere = !boot.empty() && !bootId().empty() && boot != bootId();
    return writer;
}

Path sideFile(const Path& trace, const char* suffix) {
    std::error_code ignored;
    return std::filesystem::weakly_canonical(trace, ignored).concat(suffix);
}

}  // namespace genscope
