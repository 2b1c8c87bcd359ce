#include "core/trace/copy.h"

namespace genscope {

std::vector<Segment> segmentsBefore(const TraceReader& trace, int64_t step) {
    std::vector<Segment> segments;
    for (PlacedSegment& placed : trace.segments({step, step + 1})) segments.push_back(std::move(placed.segment));
    return segments;
}

void copyUsersAttachments(const TraceReader& trace, const StepOutline& step, TraceWriter& writer) {
    const Range own{step.step, step.step + 1};
    for (const auto& each : trace.attachments<PinnedTensor>(own)) writer.attach(step, each);
    for (const auto& each : trace.attachments<SavedTensor>(own)) writer.attach(step, each);
    if (const auto notes = trace.attachments<Note>(own); !notes.empty()) writer.attach(step, notes.back());
}

std::map<int64_t, int64_t> copySteps(const Path& source, TraceWriter& writer, const Progress& progress) {
    const TraceReader main(source);
    for (const auto& [id, model] : main.models()) {
        if (id != 0) writer.addModel(id, model);
        writer.addTokens(id, main.pieces(id));
    }
    std::map<int64_t, int64_t> lengths;
    for (const Branch& branch : main.branches()) {
        if (branch.id != 0) writer.addBranch(branch);
        const TraceReader trace(source, branch.id);
        lengths[branch.id] = std::ssize(trace.steps());
        for (const Request& request : trace.requests()) {
            if (request.step >= branch.firstStep) writer.addRequest(branch.id, request);
        }
        for (const StepOutline& step : trace.steps()) {
            if (step.branch != branch.id) continue;
            report(progress, static_cast<double>(step.step), static_cast<double>(trace.steps().size()));
            writer.write(*trace.record(step.step), segmentsBefore(trace, step.step));
            copyUsersAttachments(trace, step, writer);
        }
    }
    return lengths;
}

}  // namespace genscope
