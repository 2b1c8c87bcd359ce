#include "core/report/cut_out.h"

#include <algorithm>

#include <fmt/format.h>

#include "core/check/checker.h"
#include "core/trace/cut.h"
#include "core/trace/writer.h"

namespace genscope {
namespace {

std::optional<int64_t> firstAtFault(const TraceReader& trace, const Verdict& verdict) {
    const Finding* first = leadingFinding(verdict);
    const bool isServed =
        first != nullptr && trace.steps().numbers().contains(first->step) && trace.steps()[first->step].isServed;
    return isServed ? first->request : std::nullopt;
}

std::set<int64_t> requestsInvolved(const Verdict& verdict, std::optional<int64_t> asked) {
    if (!asked) return {};
    std::set<int64_t> requests{*asked};
    for (const Finding& finding : verdict.findings) {
        const auto place = finding.request == asked && !finding.marks.empty() ? finding.marks[0].place : std::nullopt;
        if (place && place->writer) requests.insert(*place->writer);
    }
    return requests;
}

/// Copies only the embedding rows that are fed, since a segment holds those of a whole batch.
class RowCopier {
public:
    explicit RowCopier(const TraceReader& trace) : segments_(trace.segments()) {}

    /// Points the step at the copies, and gives those that are new.
    std::vector<Segment> copyFor(StepRecord& step) {
        std::vector<Segment> made;
        for (FedEmbedding& fed : step.embeddings) {
            const Place place(std::exchange(fed.segment, {}).value_or(-1),
                              std::exchange(fed.segmentRow, {}).value_or(-1));
            if (!Range{0, std::ssize(segments_)}.contains(place.first)) continue;
            const FloatArray& rows = segments_[place.first].segment.embeddings;
            if (rows.shape.empty() || !Range{0, rows.shape[0]}.contains(place.second)) continue;
            const auto [copy, isNew] = copies_.try_emplace(place, copies_.size());
            fed.segment = copy->second;
            fed.segmentRow = 0;
            if (!isNew) continue;
            const auto row = std::span(rows.values).subspan(place.second * rows.shape[1], rows.shape[1]);
            made.push_back({.kind = Segment::Kind::Embeddings, .row = fed.row});
            made.back().embeddings = {{1, rows.shape[1]}, {row.begin(), row.end()}};
        }
        return made;
    }

private:
    using Place = std::pair<int64_t, int64_t>;  // a segment, and a row of it

    std::vector<PlacedSegment> segments_;
    std::map<Place, int64_t> copies_;
};

TokenPieces piecesOf(const TraceReader& trace, const StepRecord& step, std::span<const Request> requests) {
    TokenPieces pieces;
    const auto add = [&](std::span<const int64_t> ids) {
        for (const int64_t id : ids) {
            if (auto piece = trace.piece(step.model, id)) pieces[id] = std::move(*piece);
        }
    };
    add(step.ids.values);
    for (const SequenceRecord& sequence : step.sequences) {
        add({{step.chosenFor(sequence)}});
        if (const RowRecord* outcome = step.outcomeOf(sequence)) add(outcome->top.ids);
    }
    for (const Request& request : requests) {
        for (const Prompt& prompt : request.prompts) add(prompt.ids);
    }
    return pieces;
}

}  // namespace

void writeCutOut(const TraceReader& trace, const Verdict& verdict, std::optional<int64_t> asked, const Path& target,
                 const Progress& progress) {
    if (!asked) asked = firstAtFault(trace, verdict);
    const std::set<int64_t> involved = requestsInvolved(verdict, asked);
    Runs needed;
    for (const StepOutline& step : trace.steps()) {
        if (!step.isServed) extend(needed, step.step);
    }
    for (const int64_t request : involved)
        needed = unite(needed, Runs{TraceReader(trace.path(), trace.branch(), request, progress).steps().numbers()});
    const Range steps = needed.empty()
                            ? Range{trace.steps().back().step, std::ssize(trace.steps())}
                            : Range{needed.front().begin, std::min(needed.back().end, std::ssize(trace.steps()))};

    SessionInfo session = trace.session();
    session.keeps = kSomeRequests;
    session.script.clear();  // it may list all the prompts
    session.group.clear();
    TraceWriter writer(target, session, trace.model());
    for (const auto& [id, model] : trace.models()) {
        if (id != 0) writer.addModel(id, model);
    }
    RowCopier rows(trace);
    std::set<int64_t> kept;
    for (int64_t number = steps.begin; number < steps.end; ++number) {
        report(progress, static_cast<double>(number - steps.begin), static_cast<double>(steps.size()));
        const auto whole = holds(needed, number) ? trace.recordOrStandIn(number) : nullptr;
        StepRecord step = !whole            ? cutStep({emptyOutline(0, number)}, {})
                          : whole->isServed ? cutStep(*whole, involved)
                                            : *whole;
        step.branch = 0;
        std::vector<Request> requests;
        for (const SequenceRecord& sequence : step.sequences) {
            if (!sequence.request || !kept.insert(*sequence.request).second) continue;
            if (auto request = trace.request(*sequence.request)) requests.push_back(std::move(*request));
        }
        const std::vector<Segment> segments = rows.copyFor(step);
        writer.write(step, segments, piecesOf(trace, step, requests), requests);
    }
    // The other requests' own findings would name yet more.
    std::erase_if(kept, [&](int64_t request) { return request != asked && involved.contains(request); });
    Verdict told = verdictOn(verdict, kept);
    told.remarks.push_back(
        involved.empty()
            ? "no request of the serving engine is included, since none has a finding; name one to include it"
            : fmt::format("this was cut out of a serving engine's trace, with only {} {}",
                          involved.size() > 1 ? "requests" : "request", fmt::join(involved, " and ")));
    writer.attach(StepOutline{.step = steps.begin}, told);
}

}  // namespace genscope
