#pragma once

#include <filesystem>
#include <stdexcept>
#include <string>

namespace genscope {

using Path = std::filesystem::path;

/// Bad input. `subject` is the file or option at fault. Caught at the edge: `main`, or the window's worker thread.
class InputError : public std::runtime_error {
public:
    InputError(const Path& subject, const std::string& cause)
        : std::runtime_error(subject.string() + ": " + cause), causeAt_(subject.string().size() + 2) {}

    std::string subject() const { return std::string(what()).substr(0, causeAt_ - 2); }
    std::string cause() const { return what() + std::min(causeAt_, std::string_view(what()).size()); }

private:
    size_t causeAt_;
};

/// A checkpoint that is sound, and asks for something that genscope's engine does not have.
class Unsupported : public InputError {
public:
    using InputError::InputError;
};

/// Thrown by a progress callback to abandon the work that it reports on.
class Cancelled : public std::runtime_error {
public:
    Cancelled() : std::runtime_error("cancelled") {}
};

}  // namespace genscope
