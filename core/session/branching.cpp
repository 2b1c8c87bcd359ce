#include "core/session/branching.h"

#include <fmt/format.h>

#include "core/trace/copy.h"

namespace genscope {
namespace {

/// With nothing new to feed, a branch gets what the old line was given there. A Python remembers that itself.
std::vector<Segment> inputsToRepeat(const TraceReader& trace, int64_t step) {
    return trace.session().holdsSequence ? segmentsBefore(trace, step) : std::vector<Segment>();
}

std::string labelOf(const Advance& request, const TraceReader& trace) {
    if (!request.inputs.empty()) {
        const Segment& first = request.inputs.front();
        return first.kind == Segment::Kind::Embeddings ? "with " + first.source : "other input";
    }
    if (!request.tampering.fault.empty()) return request.tampering.fault;
    const auto next = trace.recordIfKept(request.from.step + 1);
    return !next || next->fault.empty() ? "again" : "fault off";
}

}  // namespace

Advance withBranch(Advance request, const TraceReader& trace, bool leavesProgram) {
    const bool branches = leavesProgram || request.from.step + 1 < std::ssize(trace.steps());
    if (branches) request.label = labelOf(request, trace);
    if (!request.tampering.edits.empty()) request.label = request.tampering.edits.front().text();
    if (request.from.step >= 0) {
        Tampering earlier = Tampering::of(*trace.record(request.from.step));
        earlier.dropFinished();
        request.tampering.edits.insert(request.tampering.edits.begin(), earlier.edits.begin(), earlier.edits.end());
    }
    if (branches && request.inputs.empty()) request.inputs = inputsToRepeat(trace, request.from.step + 1);
    return request;
}

Advance choosingInstead(const TraceReader& trace, const StepRecord& step, int64_t row, int64_t token,
                        const std::string& tokenText, const RunOptions& options) {
    Tampering tampering = Tampering::of(step);
    tampering.edits.emplace_back(fmt::format("choose token={} row={}", token, row));
    return {.from = {trace.branch(), step.step - 1},
            .inputs = inputsToRepeat(trace, step.step),
            .options = options,
            .tampering = std::move(tampering),
            .label = fmt::format("choose \"{}\"", tokenText)};
}

}  // namespace genscope
