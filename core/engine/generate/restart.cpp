#include "core/engine/generate/restart.h"

#include <fmt/format.h>

#include "core/base/log.h"
#include "core/base/scratch.h"
#include "core/base/strings.h"
#include "core/trace/copy.h"

namespace genscope {

LoadOptions usableHere(LoadOptions options) {
    const bool lacksOne = std::ranges::any_of(options.devices, [](const std::string& name) {
        return name.starts_with("cuda:") && parseInteger(name.substr(name.find(':') + 1)) >= cudaDeviceCount();
    });
    if (!lacksOne) return options;
    log::warn("the trace's GPUs are not all here, so simulated CPU devices stand in for them");
    for (size_t index = 0; index < options.devices.size(); ++index)
        options.devices[index] = fmt::format("cpu:{}", index);
    return options;
}

void replayInto(Session& session, const TraceReader& trace, int64_t lastStep, const Progress& progress) {
    requireRepeatable(trace);
    requireSameModel(trace, session.model().info);
    session.loop().append(segmentsBefore(trace, 0));
    for (int64_t step = 0; step <= lastStep; ++step) {
        report(progress, static_cast<double>(step), static_cast<double>(lastStep + 1));
        if (step > 0) session.loop().append(segmentsBefore(trace, step));
        const auto recorded = trace.record(step);
        const StepRecord repeated = session.repeat(*recorded, trace.path(), Loop::Repeat::Faithfully).record;
        if (repeated.error && !recorded->failed) {
            throw InputError(trace.path(),
                             fmt::format("step {} fails when it is run again: {}", step, repeated.error->message));
        }
    }
    session.loop().resume();
}

TraceDiff reproduce(const TraceReader& trace, const std::shared_ptr<const LoadedModel>& model) {
    requireRepeatable(trace);
    requireSameShape(trace, model->info);
    if (hasOtherWeights(trace, model->info))
        log::warn(model->info.name + " has different weights than the model that made the trace");
    if (trace.steps().empty()) throw InputError(trace.path(), "the trace has no steps");
    const ScratchFolder scratch;
    const Path rerun = scratch.path() / "rerun.gstrace";
    Session session(model, trace.session().run, rerun);
    for (const StepOutline& step : trace.steps()) {
        session.loop().append(segmentsBefore(trace, step.step));
        const auto recorded = trace.record(step.step);
        if (session.repeat(*recorded, trace.path(), Loop::Repeat::Afresh).record.failed != step.failed) break;
    }
    return compareTraces(trace, TraceReader(rerun));
}

}  // namespace genscope
