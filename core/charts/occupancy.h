#pragma once

#include <memory>
#include <unordered_map>

#include "core/trace/records.h"

namespace genscope {

/// A stretch of steps for which a request ran, or held a place in the pool. It is small, since there are millions.
struct Lease {
    enum class Kind : std::uint8_t { Prefill, Decode, Block, SharedBlock, Copy, State };

    Kind kind = Kind::Block;
    std::uint16_t group = 0;   // of layers
    std::int32_t place = 0;    // a block, a state's slot, or the request itself
    std::int32_t request = 0;  // of a shared block, the one that first held it; of a copy, the block that was copied
    std::int32_t begin = 0;
    std::int32_t end = 0;

    Range steps() const { return {begin, end}; }
};

/// Which request of an inference server held what, and when. A copy costs as much as the pool, and not as the steps.
class Occupancy {
public:
    void add(const StepRecord& step);

    /// Those that overlap these steps.
    std::vector<Lease> during(Range steps) const;
    int64_t stepsAdded() const { return end_; }
    int64_t lastRequest() const { return lastRequest_; }
    bool isEmpty() const { return lastRequest_ < 0; }

private:
    struct Chunk {
        Range steps;
        std::vector<Lease> leases;
    };
    struct LiveRequest {
        Lease lane;
        std::vector<std::vector<int64_t>> tables;  // by group
        std::vector<Lease> states;                 // likewise
    };
    struct Held {
        Lease lease;
        int64_t holders = 0;
        int64_t sumOfHolders = 0;  // which names the last one
    };

    void close(const Lease& lease, int64_t end);
    void changeHolders(size_t group, int64_t block, int64_t request, int64_t by);
    void release(int64_t request);
    void addTables(size_t group, const StepRecord& step);
    void addSequence(const StepRecord& step, size_t index);

    std::vector<std::shared_ptr<const Chunk>> chunks_;
    Chunk latest_;
    std::unordered_map<int64_t, LiveRequest> live_;
    std::vector<std::unordered_map<int64_t, Held>> blocks_;  // by group
    int64_t now_ = 0;
    int64_t end_ = 0;
    int64_t lastRequest_ = -1;
};

}  // namespace genscope
