#pragma once

#include <array>
#include <mutex>
#include <string>
#include <thread>

namespace genscope {

/// The standard streams of a program that has no terminal. Any thread may call it, and none of its calls waits.
class Console {
public:
    Console();
    ~Console();
    Console(const Console&) = delete;
    Console& operator=(const Console&) = delete;

    /// The program's ends.
    int input() const { return input_[1]; }
    int output() const { return output_[1]; }

    /// What it has printed since the last call. Of a flood, only the end is kept.
    std::string takeOutput();
    /// The same for a program that has ended, with all that was still on its way.
    std::string drain();
    /// False if the program has left so much unread that this does not fit.
    bool type(std::string_view text) const;
    void endInput() const;

private:
    void gather(const std::stop_token& stop);

    std::array<int, 2> input_{};
    std::array<int, 2> output_{};
    std::mutex lock_;
    std::string printed_;
    std::jthread reader_;
};

/// Cut to a length that fits a message.
std::string lastLineOf(std::string_view printed);

}  // namespace genscope
