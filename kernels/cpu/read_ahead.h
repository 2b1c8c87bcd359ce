#pragma once

#include "kernels/jobs.h"

/// A decode step is as slow as the memory that feeds it, and every step reads the same matrices in the same order. So a
/// thread that would otherwise wait sends for its share of the matrices that came next the last time. These are hints
/// to the cache alone: a wrong guess, or one about memory that has been freed, changes no result.
namespace genscope::kernels::cpu {

/// Stretches of a matrix that a thread reads side by side.
inline constexpr int64_t kStreams = 4;

/// Says that the threads are about to read these bytes: as kStreams equal parts, each of which they share in order.
/// Null stands for a matrix that is read in some other way.
void noteReading(const void* first, int64_t bytes);

/// One thread's place in what is to come.
class ReadAhead {
public:
    ReadAhead(int thread, int threads) : thread_(thread), threads_(threads) {}

    /// Starts again, after the matrix that was noted last, unless it is already reading on from there.
    void restart();
    /// Sends for a few lines. False once it is as far ahead as a cache can hold.
    bool advance();

private:
    int64_t thread_, threads_;
    const char* after_ = nullptr;
    const char* matrix_ = nullptr;
    int64_t streamBytes_ = 0, at_ = 0, end_ = 0;
    int64_t budget_ = 0;  // bytes
};

}  // namespace genscope::kernels::cpu
