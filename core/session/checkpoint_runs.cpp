#include "core/session/checkpoint_runs.h"

#include <algorithm>
#include <cmath>

#include <fmt/format.h>

#include "core/session/debug_session.h"
#include "core/target/chat.h"

namespace genscope {
namespace {

constexpr int64_t kNewTokens = 24;

double logSumOf(std::span<const float> logits) {
    const double largest = std::ranges::max(logits);
    double sum = 0;
    for (const float logit : logits) sum += std::exp(logit - largest);
    return largest + std::log(sum);
}

}  // namespace

Segment builtInText() {
    return {.kind = Segment::Kind::Text,
            .text =
                "In 1969, Zoë's team measured 12,450 km of coastline (about 7,736 miles).\n\n"
                "def mean(xs):\n    return sum(xs) / len(xs)  # 平均\n\n"
                "The harbour was quiet that morning, and the first thing that she noticed was"};
}

Segment builtInTurn() {
    return {.kind = Segment::Kind::Text,
            .row = 1,
            .text = "Why is the sky blue? Answer in two sentences.",
            .role = role::kUser};
}

std::vector<Segment> tokenised(const std::shared_ptr<Target>& target, const std::vector<Segment>& inputs,
                               const Path& trace, const Progress& progress) {
    DebugSession session(target, trace, {});
    session.advance({.inputs = inputs}, progress, [](Place) { return false; });
    session.close();
    const int64_t context = target->info().model.context.value_or(INT32_MAX);
    std::map<int64_t, int64_t> fed;  // by row
    std::vector<Segment> segments;
    for (PlacedSegment& placed : TraceReader(trace).segments({0, 1})) {
        Segment& segment = placed.segment;
        const int64_t room = std::max(context - kNewTokens, context / 2) - fed[segment.row];
        segment.ids.resize(std::clamp<int64_t>(room, 0, std::ssize(segment.ids)));
        if (segment.kind == Segment::Kind::Text) segment = {.row = segment.row, .ids = segment.ids};
        fed[segment.row] += lengthOf(segment);
        if (lengthOf(segment) > 0) segments.push_back(std::move(segment));
    }
    return segments;
}

TokenRows idsOf(std::span<const Segment> inputs) {
    TokenRows rows;
    for (const Segment& segment : inputs) {
        rows.resize(std::max<size_t>(rows.size(), segment.row + 1));
        std::ranges::copy(segment.ids, std::back_inserter(rows[segment.row]));
    }
    return rows;
}

CheckpointRun runCheckpoint(const std::shared_ptr<Target>& target, const std::vector<Segment>& inputs,
                            const Path& trace, const CheckpointRun* leader, const Progress& progress) {
    const int64_t context = target->info().model.context.value_or(INT32_MAX);
    const int64_t steps =
        leader != nullptr ? std::ssize(leader->chosen) : std::clamp<int64_t>(context / 2, 1, kNewTokens);
    const RunOptions options{.maxNewTokens = steps, .ignoreEos = true};
    std::vector<std::string> choices;
    for (int64_t step = 0; leader != nullptr && step < steps; ++step) {
        for (size_t row = 0; row < leader->chosen[step].size(); ++row)
            choices.push_back(fmt::format("{}:choose token={} row={}", step, leader->chosen[step][row], row));
    }
    CheckpointRun run;
    DebugSession session(target, trace, options);
    TraceReader written(trace);
    session.advance({.inputs = inputs, .options = options, .once = false, .laterEdits = EditSchedule(choices)}, {},
                    [&](Place place) {
                        report(progress, static_cast<double>(place.step), static_cast<double>(steps));
                        written.refresh();
                        if (written.steps().back().failed) return false;
                        const std::vector<int64_t>& chosen = run.chosen.emplace_back(written.steps().back().chosen);
                        const std::vector<float> logits = target->logits().values;
                        const int64_t width = std::ssize(logits) / std::ssize(chosen);
                        for (auto row = logits.begin(); row != logits.end(); row += width)
                            run.logits.emplace_back(row, row + width);
                        return true;
                    });
    written.disconnect();
    session.close();
    return run;
}

std::optional<Drift> driftBetween(const CheckpointRun& a, const CheckpointRun& b) {
    Drift drift{.positions = std::min(std::ssize(a.logits), std::ssize(b.logits))};
    if (drift.positions == 0) return std::nullopt;
    const auto count = static_cast<double>(drift.positions);
    for (int64_t position = 0; position < drift.positions; ++position) {
        // One table may be padded.
        const size_t width = std::min(a.logits[position].size(), b.logits[position].size());
        const auto inA = std::span(a.logits[position]).first(width);
        const auto inB = std::span(b.logits[position]).first(width);
        const double sumOfA = logSumOf(inA);
        const double sumOfB = logSumOf(inB);
        for (size_t token = 0; token < width; ++token) {
            const double logShare = inA[token] - sumOfA;
            if (std::isfinite(logShare))
                drift.klDivergence += std::exp(logShare) * (logShare - inB[token] + sumOfB) / count;
        }
        drift.agreement +=
            std::ranges::max_element(inA) - inA.begin() == std::ranges::max_element(inB) - inB.begin() ? 1 / count : 0;
    }
    drift.klDivergence = std::abs(drift.klDivergence);
    return drift;
}

}  // namespace genscope
