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

/// Long enough to bridge the gaps within a step, and no longer: between steps the program may idle for minutes.
constexpr std::chrono::microseconds kPatience{400};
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

/// Spins a little, and then lets another thread have the core.
template <typename Condition>
bool spinFor(Condition isMet) {
    for (int spin = 0; spin < 256; ++spin) {
        if (isMet()) return true;
        hwy::Pause();
    }
    std::this_thread::yield();
    return false;
}

/// Tasks are claimed, not dealt, so the caller never waits for a thread that is asleep or has no core.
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
    bool run(int64_t count, void (*task)(const void*, int64_t), const void* context) {
        const std::unique_lock turn(inUse_, std::try_to_lock);
        if (!turn) return false;
        task_ = task;
        context_ = context;
        unfinished_.store(count, std::memory_order_relaxed);
        ticket_ = static_cast<std::uint64_t>(count) << 32;
        if (sleepers_ > 0) wakeAll();
        drain();
        while (!spinFor([&] { return unfinished_ == 0; })) continue;
        if (failure_) std::rethrow_exception(std::exchange(failure_, nullptr));
        return true;
    }

private:
    static bool isValid(std::uint64_t ticket) { return (ticket & 0xFFFFFFFFU) < ticket >> 32; }

    void wakeAll() {
        const std::lock_guard lock(mutex_);
        wake_.notify_all();
    }

    void drain() {
        for (std::uint64_t ticket = ticket_++; isValid(ticket); ticket = ticket_++) {
            try {
                task_(context_, static_cast<int64_t>(ticket & 0xFFFFFFFFU));
            } catch (...) {
                const std::lock_guard lock(mutex_);
                failure_ = std::current_exception();
            }
            --unfinished_;
        }
    }

    void serve() {
        const auto isWanted = [&] { return isValid(ticket_) || closing_; };
        while (!closing_) {
            drain();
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

    alignas(64) std::atomic<std::uint64_t> ticket_ = 0;  // the count of tasks, above the next one's index
    void (*task_)(const void*, int64_t) = nullptr;
    const void* context_ = nullptr;
    std::atomic<int64_t> unfinished_ = 0;
    std::atomic<int> sleepers_ = 0;
    std::atomic<bool> closing_ = false;
    std::exception_ptr failure_;
    std::condition_variable wake_;
    std::mutex mutex_, inUse_;
    std::vector<std::jthread> workers_;
};

}  // namespace

int threadCount() {
    static const int count = [] {
        const char* text = std::getenv("OMP_NUM_THREADS");
        const int64_t asked = text != nullptr ? std::strtol(text, nullptr, 10) : 0;
        return static_cast<int>(std::clamp<int64_t>(asked > 0 ? asked : usableCores(), 1, kMaxThreads));
    }();
    return count;
}

void runTasks(int64_t count, void (*task)(const void*, int64_t), const void* context) {
    static Pool pool;
    if (pool.run(count, task, context)) return;
    for (int64_t index = 0; index < count; ++index) task(context, index);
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
