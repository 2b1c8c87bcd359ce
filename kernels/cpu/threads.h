#pragma once

#include <algorithm>

#include "kernels/jobs.h"

namespace genscope::kernels::cpu {

/// `OMP_NUM_THREADS`, as for LibTorch, or else the cores that this process may use.
int threadCount();

using TaskCall = void (*)(const void* context, int64_t index);

/// Calls `task` for each index below `count`, on the caller's thread and the pool's.
void runTasks(int64_t count, TaskCall task, const void* context);

/// Calls `work(begin, end)` on stretches that cover [0, count). `cost` is about how many values one item touches: a
/// small job is not worth a second thread.
template <typename Work>
void inParallel(int64_t count, int64_t cost, const Work& work) {
    constexpr int64_t kLeastCost = 16384;
    const int64_t tasks = std::min({count, count * cost / kLeastCost, int64_t{64} * threadCount()});
    if (tasks <= 1 || threadCount() == 1) return work(0, count);
    const auto task = [&](int64_t index) { work(index * count / tasks, (index + 1) * count / tasks); };
    runTasks(tasks, [](const void* erased, int64_t index) { (*static_cast<decltype(&task)>(erased))(index); }, &task);
}

/// `Inputs` and `Job` are filled for all threads by the one that calls the kernel. `Task` is each thread's own.
enum class Scratch : std::uint8_t { Inputs, Job, Task };

/// Aligned for any vector, and kept by the thread for its next call.
float* scratch(Scratch kind, int64_t count);

}  // namespace genscope::kernels::cpu
