#include "core/report/cut_out.h"

#include <algorithm>

#include "core/check/checker.h"
#include "core/trace/copy.h"
#include "core/trace/cut.h"
#include "core/trace/writer.h"

namespace genscope {
namespace {

bool isOfOthers(const SequenceRecord& sequence, const Involved& involved) {
    return sequence.fed > 0 && involved.others > 0 &&
           !(sequence.request && involved.requests.contains(*sequence.request));
}

template <typename T>
void fillPlaces(Array<T>& array, const StepRecord& step, const SequenceRecord& sequence, T value) {
    const int64_t width = std::ssize(array.values) / (step.rows * step.fed);
    std::fill_n(array.values.begin() + (((sequence.row * step.fed) + sequence.begin) * width), sequence.fed * width,
                value);
}

/// Takes out of a plain step all that tells what was fed to the other requests of its batch.
void blankOthers(StepRecord& step, const Involved& involved) {
    for (SequenceRecord& sequence : step.sequences) {
        if (!isOfOthers(sequence, involved)) continue;
        const int64_t row = sequence.row;
        fillPlaces(step.ids, step, sequence, kNoToken);
        for (LayerRecord& layer : step.layers) {
            fillPlaces(layer.projection, step, sequence, 0.0F);
            fillPlaces(layer.norm, step, sequence, 0.0F);
        }
        for (char& origin : std::span(step.origins[row]).subspan(sequence.begin, sequence.fed))
            origin = origin == static_cast<char>(Origin::Padding) ? origin : static_cast<char>(Origin::Unknown);
        std::erase_if(step.embeddings, [&](const auto& fed) { return fed.row == row && covers(sequence, fed.index); });
        if (!step.rowRecords.empty() && covers(sequence, step.rowRecords[row].choiceIndex.value_or(step.fed - 1))) {
            step.rowRecords[row] = {};
            step.chosen[row] = kNoToken;
        }
        sequence.request = sequence.chosen = std::nullopt;
        sequence.outcome.reset();
        // A digest of a few ids gives them away.
        for (InputRecord& input : step.inputs) input.before = input.after = std::nullopt;
    }
}

Runs stepsNeeded(const TraceReader& trace, const Involved& involved, const Progress& progress) {
    if (involved.others == 0) return {trace.steps().numbers()};
    Runs needed;
    std::set<int64_t> served = involved.requests;
    for (const StepOutline& outline : trace.steps()) {
        if (outline.isServed) continue;
        report(progress, static_cast<double>(outline.step), static_cast<double>(trace.steps().size()));
        bool isNeeded = involved.requests.empty();
        const auto step = trace.recordOrStandIn(outline.step);
        for (const SequenceRecord& sequence : step->sequences) {
            isNeeded |=
                sequence.request ? involved.requests.contains(*sequence.request) : involved.failure == outline.step;
            if (sequence.request) served.erase(*sequence.request);
        }
        if (isNeeded) extend(needed, outline.step);
    }
    if (std::ranges::none_of(trace.steps(), &StepOutline::isServed)) return needed;
    for (const int64_t request : served)
        needed = unite(needed, Runs{TraceReader(trace.path(), trace.branch(), request, progress).steps().numbers()});
    return needed;
}

/// `whole` are the steps that hold no other request.
Verdict toldOf(const Verdict& verdict, const Involved& involved, const Runs& whole) {
    if (involved.others == 0) return verdict;
    // The findings of a request that was misread would name yet more.
    std::set<int64_t> requests = involved.requests;
    for (const int64_t request : involved.misread) requests.erase(request);
    Verdict told = verdictOn(verdict, requests);
    // An exception's message may quote any request.
    std::erase_if(told.findings, [&](const Finding& each) {
        return !each.request && each.rule == "step-failed" && involved.failure != each.step;
    });
    for (Finding& finding : told.findings)
        std::erase_if(finding.marks,
                      [&](const Mark& mark) { return mark.step != finding.step && !holds(whole, mark.step); });
    const auto hasError = [](const Verdict& each) { return std::ranges::any_of(each.findings, isError); };
    if (hasError(verdict) && !hasError(told))
        markIncomplete(told, "the run has an error in a request that is left out");
    return told;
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

}  // namespace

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

void writeCutOut(const TraceReader& trace, const Verdict& verdict, const Involved& involved, const Path& target,
                 const Progress& progress) {
    const Runs needed = stepsNeeded(trace, involved, progress);
    const Range steps = needed.empty()
                            ? Range{trace.steps().back().step, std::ssize(trace.steps())}
                            : Range{needed.front().begin, std::min(needed.back().end, std::ssize(trace.steps()))};

    SessionInfo session = trace.session();
    session.keeps = kSomeRequests;
    session.group.clear();
    session.runId.clear();
    TraceWriter writer(target, session, trace.model());
    for (const auto& [id, model] : trace.models()) {
        if (id != 0) writer.addModel(id, model);
    }
    RowCopier rows(trace);
    std::set<int64_t> kept;
    Runs untouched;
    for (int64_t number = steps.begin; number < steps.end; ++number) {
        report(progress, static_cast<double>(number - steps.begin), static_cast<double>(steps.size()));
        const auto whole = holds(needed, number) ? trace.recordOrStandIn(number) : nullptr;
        StepRecord step = whole ? *whole : cutStep({emptyOutline(0, number)}, {});
        if (std::ranges::none_of(step.sequences, [&](const auto& each) { return isOfOthers(each, involved); })) {
            if (whole) extend(untouched, number);
            if (step.isServed && involved.others > 0) step = cutStep(step, involved.requests);
        } else if (step.isServed) {
            step = cutStep(step, involved.requests);
        } else {
            blankOthers(step, involved);
        }
        step.branch = 0;
        std::vector<Request> requests;
        for (const SequenceRecord& sequence : step.sequences) {
            if (!sequence.request || !kept.insert(*sequence.request).second) continue;
            if (auto request = trace.request(*sequence.request)) requests.push_back(std::move(*request));
        }
        const std::vector<Segment> segments = rows.copyFor(step);
        writer.write(step, segments, piecesOf(trace, step, requests), requests);
        // A tensor of a shared step holds the other requests too.
        if (holds(untouched, number)) copyUsersAttachments(trace, step, writer);
    }
    writer.attach(StepOutline{.step = steps.begin}, toldOf(verdict, involved, untouched));
}

}  // namespace genscope
