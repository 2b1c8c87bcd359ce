#include "kernels/cpu/threads.h"

#include <array>
#include <atomic>
#include <chrono>
#include <condition_variable>
#include <cstdlib>
#include <exception>
#include <fstream>
#include <mutex>
#include <set>
#include <string>
#include <thread>
#include <utility>
#include <vector>

#include <hwy/aligned_allocator.h>
#include <hwy/cache_control.h>
#include <sched.h>

namespace genscope::kernels::cpu {
namespace {

/// Long enough to bridge the gaps within and between the steps of a run, and no longer: after one, the program may idle
/// for minutes.
constexpr std::chrono::microseconds kPatience{1000};
constexpr int kMaxThreads = 256;

/// Two hardware threads of one core add nothing to arithmetic like ours.
int usableCores() {
    cpu_set_t allowed;
    if (::sched_getaffinity(0, sizeof allowed, &allowed) != 0) return 1;
    std::set<int> cores;
    for (int cpu = 0; cpu < CPU_SETSIZE; ++cpu) {
        if (!CPU_ISSET(cpu, &allowed)) continue;
        int first = 0;
        std::ifstream siblings("/sys/devices/system/cpu/cpu" + std::to_string(cpu) + "/topology/thread_siblings_list");
        cores.insert(siblings >> first ? first : cpu);
    }
    int64_t quota = 0;
    int64_t period = 0;
    const bool isLimited = std::ifstream("/sys/fs/cgroup/cpu.max") >> quota >> period && period > 0;
    return static_cast<int>(isLimited ? std::min(std::ssize(cores), ceilDiv(quota, period)) : std::ssize(cores));
}

/// Tasks are claimed, not dealt, so the caller never waits for a thread that is asleep or has no core.
class alignas(64) Batch {
public:
    /// The last one must be done.
    void post(int64_t count, TaskCall task, const void* context) {
        task_ = task;
        context_ = context;
        unfinished_.store(count, std::memory_order_relaxed);
        ticket_ = static_cast<std::uint64_t>(count) << 32;
    }

    bool hasUnclaimed() const { return isValid(ticket_); }
    bool isDone() const { return unfinished_ == 0; }

    /// False if none was left.
    bool runOne() {
        const std::uint64_t ticket = hasUnclaimed() ? ticket_++ : 0;
        if (!isValid(ticket)) return false;
        try {
            task_(context_, static_cast<int64_t>(ticket & 0xFFFFFFFFU));
        } catch (...) {
            const std::lock_guard lock(failing_);
            failure_ = std::current_exception();
        }
        --unfinished_;
        return true;
    }

    void rethrow() {
        if (failure_) std::rethrow_exception(std::exchange(failure_, nullptr));
    }

private:
    static bool isValid(std::uint64_t ticket) { return (ticket & 0xFFFFFFFFU) < ticket >> 32; }

    std::atomic<std::uint64_t> ticket_ = 0;  // the count of tasks, above the next one's index
    TaskCall task_ = nullptr;
    const void* context_ = nullptr;
    std::atomic<int64_t> unfinished_ = 0;
    std::exception_ptr failure_;
    std::mutex failing_;
};

class Pool {
public:
    Pool() {
        for (int worker = 1; worker < threadCount(); ++worker) workers_.emplace_back([this] { serve(); });
    }

    ~Pool() {
        closing_ = true;
        wakeAll();
    }

    /// False if another thread is using the pool.
    bool run(int64_t count, TaskCall task, const void* context) {
        const std::unique_lock turn(inUse_, std::try_to_lock);
        if (!turn) return false;
        tasks_.post(count, task, context);
        if (sleepers_ > 0) wakeAll();
        while (tasks_.runOne()) continue;
        while (!spinFor([&] { return tasks_.isDone(); })) continue;
        tasks_.rethrow();
        return true;
    }

    bool startChores(int64_t count, TaskCall task, const void* context) {
        if (hasChores_.exchange(true)) return false;
        chores_.post(count, task, context);
        return true;
    }

    void finishChores() {
        while (!spinFor([&] { return chores_.isDone(); })) continue;
        hasChores_ = false;
    }

private:
    /// Does chores or spins a little, and then lets another thread have the core.
    template <typename Condition>
    bool spinFor(Condition isMet) {
        for (int spin = 0; spin < 256;) {
            if (isMet()) return true;
            if (chores_.runOne()) continue;
            hwy::Pause();
            ++spin;
        }
        std::this_thread::yield();
        return false;
    }

    void wakeAll() {
        const std::lock_guard lock(mutex_);
        wake_.notify_all();
    }

    void serve() {
        const auto isWanted = [&] { return tasks_.hasUnclaimed() || closing_; };
        while (!closing_) {
            while (tasks_.runOne()) continue;
            const auto deadline = std::chrono::steady_clock::now() + kPatience;
            while (!spinFor(isWanted)) {
                if (std::chrono::steady_clock::now() < deadline) continue;
                std::unique_lock lock(mutex_);
                ++sleepers_;
                // Any call wakes it for good, even one whose tasks are gone by then: more will follow.
                if (!isWanted()) wake_.wait(lock);
                --sleepers_;
                break;
            }
        }
    }

    Batch tasks_, chores_;
    std::atomic<bool> hasChores_ = false;
    std::atomic<int> sleepers_ = 0;
    std::atomic<bool> closing_ = false;
    std::condition_variable wake_;
    std::mutex mutex_, inUse_;
    std::vector<std::jthread> workers_;
};

Pool& pool() {
    static Pool shared;
    return shared;
}

}  // namespace

int threadCount() {
    static const int count = [] {
        const char* text = std::getenv("OMP_NUM_THREADS");
        const int64_t asked = text != nullptr ? std::strtol(text, nullptr, 10) : 0;
        return static_cast<int>(std::clamp<int64_t>(asked > 0 ? asked : usableCores(), 1, kMaxThreads));
    }();
    return count;
}

void runTasks(int64_t count, TaskCall task, const void* context) {
    if (pool().run(count, task, context)) return;
    for (int64_t index = 0; index < count; ++index) task(context, index);
}

bool startChores(int64_t count, TaskCall task, const void* context) {
    return pool().startChores(count, task, context);
}

void finishChores() {
    pool().finishChores();
}

float* scratch(Scratch kind, int64_t count) {
    thread_local std::array<std::pair<int64_t, decltype(hwy::AllocateAligned<float>(1))>, 2> buffers;
    auto& [size, memory] = buffers[static_cast<size_t>(kind)];
    if (size < count) {
        size = 0;
        memory = hwy::AllocateAligned<float>(2 * count);
        if (!memory) throw std::bad_alloc();
        size = 2 * count;
    }
    return memory.get();
}

}  // namespace genscope::kernels::cpu
