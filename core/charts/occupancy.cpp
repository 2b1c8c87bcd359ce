#include "core/charts/occupancy.h"

#include <algorithm>
#include <utility>

#include "core/charts/chart.h"

namespace genscope {
namespace {

using Kind = Lease::Kind;

constexpr size_t kLeasesInChunk = 4096;
constexpr int64_t kNoBlock = -1;

Lease leaseOf(Kind kind, size_t group, int64_t place, int64_t request, int64_t step) {
    const auto small = [](int64_t number) { return static_cast<std::int32_t>(number); };
    return {kind, static_cast<std::uint16_t>(group), small(place), small(request), small(step), small(step)};
}

bool overlap(Range a, Range b) {
    return a.begin < b.end && b.begin < a.end;
}

}  // namespace

void Occupancy::close(const Lease& lease, int64_t end) {
    if (end <= lease.begin) return;
    latest_.leases.emplace_back(lease).end = static_cast<std::int32_t>(end);
    latest_.steps = hullOf(latest_.steps, {lease.begin, end});
    if (latest_.leases.size() == kLeasesInChunk) chunks_.push_back(std::make_shared<Chunk>(std::exchange(latest_, {})));
}

void Occupancy::changeHolders(size_t group, int64_t block, int64_t request, int64_t by) {
    if (block == kNoBlock) return;
    Held& held = blocks_[group][block];
    const int64_t before = std::exchange(held.holders, held.holders + by);
    held.sumOfHolders += by * static_cast<std::int32_t>(request);
    if (before > 1 && held.holders > 1) return;
    if (before > 0) close(held.lease, now_);
    held.lease = held.holders > 1 ? leaseOf(Kind::SharedBlock, group, block, held.lease.request, now_)
                                  : leaseOf(Kind::Block, group, block, held.sumOfHolders, now_);
    if (held.holders == 0) blocks_[group].erase(block);
}

void Occupancy::release(int64_t request) {
    const auto found = live_.extract(request);
    if (!found) return;
    const LiveRequest& live = found.mapped();
    close(live.lane, live.lane.end);
    for (const Lease& state : live.states) close(state, now_);
    for (size_t group = 0; group < live.tables.size(); ++group) {
        for (const int64_t block : live.tables[group]) changeHolders(group, block, request, -1);
    }
}

void Occupancy::addTables(size_t group, const StepRecord& step) {
    const PagedKeys& keys = step.pool->keys[group];
    for (const BlockCopy& copy : keys.copies) {
        if (copy.source) close(leaseOf(Kind::Copy, group, copy.to, *copy.source, now_), now_ + 1);
    }
    for (const TableChange& change : keys.changes) {
        const int64_t request = step.sequences[change.sequence].id;
        auto& tables = live_[request].tables;
        tables.resize(blocks_.size());
        std::vector<int64_t>& table = tables[group];
        // Where the trace lacks a table's start, the rest is only added to.
        const auto first = std::min(static_cast<size_t>(change.first), table.size());
        table.resize(std::max(table.size(), first + change.blocks.size()), kNoBlock);
        for (size_t place = first; const int64_t block : change.blocks) {
            changeHolders(group, std::exchange(table[place++], block), request, -1);
            changeHolders(group, block, request, 1);
        }
    }
}

void Occupancy::addSequence(const StepRecord& step, size_t index) {
    const SequenceRecord& sequence = step.sequences[index];
    LiveRequest& live = live_[sequence.id];
    lastRequest_ = std::max(lastRequest_, sequence.id);
    const Kind kind = step.originAt(0, sequence.begin) == Origin::Generated ? Kind::Decode : Kind::Prefill;
    if (live.lane.kind != kind || live.lane.end != now_) {
        close(live.lane, live.lane.end);
        live.lane = leaseOf(kind, 0, sequence.id, sequence.id, now_);
    }
    ++live.lane.end;
    for (size_t group = 0; group < step.pool->states.size(); ++group) {
        const Lease state = leaseOf(Kind::State, group, step.pool->states[group].slots[index], sequence.id, now_);
        if (group == live.states.size()) live.states.push_back(state);
        if (live.states[group].place != state.place) close(std::exchange(live.states[group], state), now_);
    }
}

void Occupancy::add(const StepRecord& step) {
    now_ = step.step;
    end_ = now_ + 1;
    if (!step.pool) return;
    blocks_.resize(std::max(blocks_.size(), step.pool->keys.size()));
    for (const int64_t request : step.pool->released) release(request);
    if (step.fed == 0) return;
    for (size_t group = 0; group < step.pool->keys.size(); ++group) addTables(group, step);
    for (size_t index = 0; index < step.sequences.size(); ++index) addSequence(step, index);
}

std::vector<Lease> Occupancy::during(Range steps) const {
    std::vector<Lease> found;
    const auto take = [&](const Lease& lease, int64_t end) {
        if (overlap({lease.begin, end}, steps)) found.emplace_back(lease).end = static_cast<std::int32_t>(end);
    };
    const auto takeAll = [&](const Chunk& chunk) {
        if (!overlap(chunk.steps, steps)) return;
        for (const Lease& lease : chunk.leases) take(lease, lease.end);
    };
    for (const auto& chunk : chunks_) takeAll(*chunk);
    takeAll(latest_);
    for (const auto& [request, live] : live_) {
        take(live.lane, live.lane.end);
        for (const Lease& state : live.states) take(state, end_);
    }
    for (const auto& group : blocks_) {
        for (const auto& [block, held] : group) take(held.lease, end_);
    }
    return found;
}

}  // namespace genscope
