#include "core/report/involved.h"

#include <algorithm>

#include <fmt/format.h>

#include "core/check/checker.h"

namespace genscope {
namespace {

/// An exception outside the model has no request of its own, and most likely comes from the last one's answer.
std::optional<int64_t> requestAtFault(const TraceReader& trace, const Verdict& verdict) {
    const Finding* first = leadingFinding(verdict);
    if (first == nullptr || first->request) return first == nullptr ? std::nullopt : first->request;
    const int64_t before = first->step - 1;
    if (!trace.steps().numbers().contains(before) || trace.steps()[before].isServed) return std::nullopt;
    return trace.recordOrStandIn(before)->sequences[0].request;
}

/// Follows which requests fed the positions that each sequence holds.
class CacheFillers {
public:
    /// Gives those that fed the sequence's past.
    std::vector<int64_t> add(int64_t model, const SequenceRecord& sequence) {
        Fillers& own = bySequence_[{model, sequence.id}];
        if (sequence.parent) own = bySequence_[{model, *sequence.parent}];
        own.erase(own.lower_bound(sequence.past), own.end());
        std::vector<int64_t> earlier;
        for (const auto& entry : own) earlier.push_back(entry.second);
        if (sequence.request && (earlier.empty() || earlier.back() != sequence.request))
            own[sequence.past] = *sequence.request;
        return earlier;
    }

private:
    using Fillers = std::map<int64_t, int64_t>;  // a request, by the first position that it fed

    std::map<std::pair<int64_t, int64_t>, Fillers> bySequence_;
};

/// Those whose keys a step read, though they were not its own.
void addMisreadAt(const TraceReader& trace, const Finding& finding, std::set<int64_t>& misread) {
    if (!trace.steps().numbers().contains(finding.step)) return;
    const auto step = trace.recordOrStandIn(finding.step);
    std::set<std::optional<int64_t>> writers;  // steps
    for (const MaskRecord& mask : step->masks) {
        for (const KeyRead& read : mask.reads) {
            for (const StrayKeys& stray : read.strays) writers.insert(stray.step);
        }
    }
    for (const CrossRead& read : step->cross) {
        for (const StaleKeys& stale : read.stale) writers.insert(stale.step);
    }
    for (const auto& writer : writers) {
        if (!writer || !trace.steps().numbers().contains(*writer)) continue;
        const auto written = trace.recordOrStandIn(*writer);
        const int64_t row = std::clamp<int64_t>(finding.row, 0, written->rows - 1);
        if (const auto request = written->sequenceAt(row, 0).request) misread.insert(*request);
    }
}

}  // namespace

Involved involvedIn(const TraceReader& trace, const Verdict& verdict, std::optional<int64_t> asked,
                    const Progress& progress) {
    const std::vector<Request> all = trace.requests();
    if (asked && std::ranges::count(all, *asked, &Request::id) == 0)
        throw InputError(trace.path(), fmt::format("the trace has no request {}", *asked));
    Involved involved{asked ? asked : requestAtFault(trace, verdict)};
    if (const Finding* first = leadingFinding(verdict); !asked && first != nullptr && !first->request)
        involved.failure = first->step;
    const auto isOwn = [](const Request& request) { return !request.draftsFor; };
    if (!involved.asked && std::ranges::count_if(all, isOwn) == 1)
        involved.asked = std::ranges::find_if(all, isOwn)->id;
    std::set<int64_t>& requests = involved.requests;
    if (involved.asked) requests.insert(*involved.asked);
    if (const auto own = std::ranges::find(all, involved.asked, &Request::id); own != all.end() && own->draftsFor)
        requests.insert(*own->draftsFor);
    for (const Request& request : all) {
        if (request.draftsFor && requests.contains(*request.draftsFor)) requests.insert(request.id);
    }

    CacheFillers fillers;
    for (const StepOutline& outline : trace.steps()) {
        report(progress, static_cast<double>(outline.step), static_cast<double>(trace.steps().size()));
        if (outline.isServed || !involved.asked || requests.size() == all.size()) continue;
        const auto step = trace.recordOrStandIn(outline.step);
        for (const SequenceRecord& sequence : step->sequences) {
            const std::vector<int64_t> earlier = fillers.add(step->model, sequence);
            if (sequence.request == involved.asked) requests.insert(earlier.begin(), earlier.end());
        }
    }
    for (const Finding& finding : verdict.findings) {
        if (!involved.asked || finding.request != involved.asked) continue;
        const auto place = finding.marks.empty() ? std::nullopt : finding.marks[0].place;
        if (place && place->writer) involved.misread.insert(*place->writer);
        addMisreadAt(trace, finding, involved.misread);
    }
    std::erase_if(involved.misread, [&](int64_t request) { return !requests.insert(request).second; });
    involved.others = std::ranges::count_if(all, [&](const Request& each) { return !requests.contains(each.id); });
    return involved;
}

}  // namespace genscope
