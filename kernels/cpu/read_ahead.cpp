#include "kernels/cpu/read_ahead.h"

#include <array>
#include <atomic>

namespace genscope::kernels::cpu {
namespace {

constexpr int64_t kLineBytes = 64;
/// For all the threads together.
constexpr int64_t kMostAheadBytes = int64_t{8} << 20;
constexpr int kSlotBits = 12;

/// Matrices may share a slot, and callers may race for one. Either only spoils a guess.
struct Successor {
    std::atomic<const char*> first;
    std::atomic<int64_t> bytes;
};

std::array<Successor, 1 << kSlotBits> successors;
std::atomic<const char*> latest;

Successor& successorOf(const char* matrix) {
    return successors[reinterpret_cast<std::uintptr_t>(matrix) * 0x9E3779B97F4A7C15U >> (64 - kSlotBits)];
}

}  // namespace

void noteReading(const void* first, int64_t bytes) {
    Successor& successor = successorOf(latest.load(std::memory_order_relaxed));
    latest.store(static_cast<const char*>(first), std::memory_order_relaxed);
    // Unchanged, the slot stays in every thread's cache.
    if (successor.first == first && successor.bytes == bytes) return;
    successor.first = static_cast<const char*>(first);
    successor.bytes = bytes;
}

void ReadAhead::restart() {
    const char* read = latest.load(std::memory_order_relaxed);
    if (read == after_) return;
    matrix_ = after_ = read;
    at_ = end_ = 0;
    budget_ = kMostAheadBytes / threads_;
}

bool ReadAhead::advance() {
    constexpr int64_t kLines = 4;
    if (budget_ <= 0) return false;
    if (at_ >= end_) {
        const Successor& next = successorOf(matrix_);
        matrix_ = next.first;
        streamBytes_ = next.bytes / kStreams;
        at_ = thread_ * streamBytes_ / threads_;
        end_ = (thread_ + 1) * streamBytes_ / threads_;
    }
    budget_ = matrix_ != nullptr ? budget_ - kLines * kStreams * kLineBytes : 0;
    for (int64_t line = 0; line < kLines && matrix_ != nullptr; ++line, at_ += kLineBytes) {
        for (int64_t stream = 0; stream < kStreams; ++stream)
            __builtin_prefetch(matrix_ + stream * streamBytes_ + at_, 0, 2);
    }
    return true;
}

}  // namespace genscope::kernels::cpu
