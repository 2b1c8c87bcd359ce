#include "kernels/cpu/threads.h"

#include <array>
#include <atomic>
#include <chrono>
#include <condition_variable>
#include <cstdlib>
#include <exception>
#include <fstream>
#include <mutex>
#include <optional>
#include <set>
#include <string>
#include <thread>
#include <utility>
#include <vector>

#include <hwy/aligned_allocator.h>
#include <hwy/cache_control.h>
#include <sched.h>

#include "kernels/cpu/read_ahead.h"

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

/// Consecutive tasks. Their thread takes them from the front, and so reads memory in order. Others take from the back.
class alignas(64) Share {
public:
    void deal(int64_t begin, int64_t end) {
        ends_.store(static_cast<std::uint64_t>(end << 32 | begin), std::memory_order_release);
    }

    bool hasUnclaimed() const { return holdsAny(ends_); }

    std::optional<int64_t> claim(bool fromFront) {
        for (std::uint64_t ends = ends_; holdsAny(ends);) {
            const std::uint64_t left = fromFront ? ends + 1 : ends - (std::uint64_t{1} << 32);
            if (ends_.compare_exchange_weak(ends, left)) return fromFront ? ends & 0xFFFFFFFFU : left >> 32;
        }
        return std::nullopt;
    }

private:
    static bool holdsAny(std::uint64_t ends) { return (ends & 0xFFFFFFFFU) < ends >> 32; }

    std::atomic<std::uint64_t> ends_ = 0;  // the end, above the beginning
};

/// Any thread may claim any task, so the caller never waits for one that is asleep, slow or without a core.
class Batch {
public:
    explicit Batch(int shares) : shares_(shares) {}

    /// The last one must be done.
    void post(int64_t count, TaskCall task, const void* context) {
        task_ = task;
        context_ = context;
        unfinished_.store(count, std::memory_order_relaxed);
        const int64_t shares = std::ssize(shares_);
        for (int64_t share = shares; share-- > 0;)
            shares_[share].deal(ceilDiv(share * count, shares), ceilDiv((share + 1) * count, shares));
        std::atomic_thread_fence(std::memory_order_seq_cst);
    }

    bool hasUnclaimed(int share) const { return shares_[share].hasUnclaimed(); }
    bool isDone() const { return unfinished_ == 0; }

    /// Runs the tasks of the share `own`, and then of the next `others`.
    void run(int own, int others) {
        int64_t done = 0;
        for (int64_t next = 0; next <= std::min<int64_t>(others, std::ssize(shares_) - 1); ++next) {
            for (Share& share = shares_[(own + next) % shares_.size()];; ++done) {
                const std::optional<int64_t> index = share.claim(next == 0);
                if (!index) break;
                try {
                    task_(context_, *index);
                } catch (...) {
                    const std::lock_guard lock(failing_);
                    failure_ = std::current_exception();
                }
            }
        }
        if (done > 0) unfinished_ -= done;
    }

    void rethrow() {
        if (failure_) std::rethrow_exception(std::exchange(failure_, nullptr));
    }

private:
    std::vector<Share> shares_;
    alignas(64) TaskCall task_ = nullptr;
    const void* context_ = nullptr;
    std::atomic<int64_t> unfinished_ = 0;
    std::exception_ptr failure_;
    std::mutex failing_;
};

class ThreadPool {
public:
    ThreadPool() {
        for (int worker = 1; worker < threadCount(); ++worker) workers_.emplace_back([this, worker] { serve(worker); });
    }

    ~ThreadPool() {
        closing_ = true;
        wakeAll();
    }

    /// False if another thread is using the pool.
    bool run(int64_t count, TaskCall task, const void* context) {
        const std::unique_lock turn(inUse_, std::try_to_lock);
        if (!turn) return false;
        tasks_.post(count, task, context);
        if (sleepers_ > 0) wakeAll();
        tasks_.run(0, kMaxThreads);
        while (!spinFor([&] { return tasks_.isDone(); })) continue;
        tasks_.rethrow();
        return true;
    }

private:
    /// Reads ahead or spins a little, and then lets another thread have the core.
    template <typename Condition>
    static bool spinFor(Condition isMet, ReadAhead* ahead = nullptr) {
        for (int spin = 0; spin < 256;) {
            if (isMet()) return true;
            if (ahead != nullptr && ahead->advance()) continue;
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

    void serve(int worker) {
        constexpr int kNeighbours = 3;  // to look at every share would keep many threads busy with just that
        const auto isWanted = [&] { return tasks_.hasUnclaimed(worker) || closing_; };
        ReadAhead ahead(worker, threadCount());
        while (!closing_) {
            tasks_.run(worker, kNeighbours);
            ahead.restart();
            const auto deadline = std::chrono::steady_clock::now() + kPatience;
            while (!spinFor(isWanted, &ahead)) {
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

    Batch tasks_{threadCount()};
    std::atomic<int> sleepers_ = 0;
    std::atomic<bool> closing_ = false;
    std::condition_variable wake_;
    std::mutex mutex_, inUse_;
    std::vector<std::jthread> workers_;
};

ThreadPool& pool() {
    static ThreadPool shared;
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

float* scratch(Scratch kind, int64_t count) {
    thread_local std::array<std::pair<int64_t, decltype(hwy::AllocateAligned<float>(1))>, 3> buffers;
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
