#include "core/generate/restart.h"

#include <fmt/format.h>

#include "core/base/strings.h"

namespace genscope {
namespace {

void requireSameModel(const TraceReader& trace, const ModelInfo& given) {
    const auto describe = [](const ModelInfo& model) {
        return fmt::format("{}, {} layers of width {}, {} tokens", model.family, model.layers.size(), model.width,
                           model.vocabulary);
    };
    if (describe(trace.model()) == describe(given)) return;
    throw InputError(trace.path(), fmt::format("it was made with {} ({}), not with {} ({})", trace.model().name,
                                               describe(trace.model()), given.name, describe(given)));
}

std::vector<Segment> segmentsBefore(const std::vector<PlacedSegment>& all, int64_t step) {
    std::vector<Segment> segments;
    for (const PlacedSegment& placed : all) {
        if (placed.step == step) segments.push_back(placed.segment);
    }
    return segments;
}

}  // namespace

int64_t restartStep(const TraceReader& trace, std::optional<int64_t> asked) {
    const auto& steps = trace.steps();
    if (steps.empty()) throw InputError(trace.path(), "the trace has no step to go on from");
    if (asked && !Range{0, std::ssize(steps)}.contains(*asked)) {
        throw InputError(trace.path(), fmt::format("there is no step {}; the last is {}", *asked, steps.size() - 1));
    }
    int64_t step = asked.value_or(std::ssize(steps) - 1);
    while (!asked && step >= 0 && steps[step].failed) --step;
    return step;
}

RunOptions optionsAt(const TraceReader& trace, int64_t step) {
    RunOptions options = trace.session().run;
    if (step < 0) return options;
    const auto record = trace.record(step);
    const bool chose = std::ranges::any_of(record->chosen, [](int64_t token) { return token != kNoToken; });
    if (chose) options.sampling = record->sampling.value_or(Sampling{.seed = options.sampling.seed});
    return options;
}

void replayInto(Session& session, const TraceReader& trace, int64_t lastStep, const Progress& progress) {
    requireSameModel(trace, session.model().info);
    const std::vector<PlacedSegment> segments = trace.segments();
    if (segments.empty())
        throw InputError(trace.path(), "the trace does not hold its inputs, so it cannot be run again");
    session.append(segmentsBefore(segments, 0));
    for (int64_t step = 0; step <= lastStep; ++step) {
        report(progress, static_cast<double>(step), static_cast<double>(lastStep + 1));
        if (step > 0) session.append(segmentsBefore(segments, step));
        const auto recorded = trace.record(step);
        const StepRecord repeated = session.repeat(*recorded, trace.path()).record;
        if (repeated.failed && !recorded->failed) {
            throw InputError(trace.path(), fmt::format("step {} fails when it is run again: {}", step,
                                                       repeated.error.value().message));
        }
    }
    session.resume();
}

}  // namespace genscope
