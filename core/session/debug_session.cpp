#include "core/session/debug_session.h"

#include <algorithm>
#include <utility>

#include <fmt/format.h>

#include "core/base/log.h"
#include "core/check/checker.h"
#include "core/check/reference_gaps.h"
#include "core/session/verdict.h"

namespace genscope {
namespace {

std::string stateOverLimit(const StepRecord& step, double limit) {
    for (const LayerRecord& layer : step.layers) {
        const auto& state = layer.shards.front().state;
        if (!state || state->norm.values.empty()) continue;
        const float most = std::ranges::max(state->norm.values);
        if (most > limit) return fmt::format("a state of layer {} has norm {:.4g}", layer.layer, most);
    }
    return "";
}

std::string outputOverLimit(const StepRecord& step, double limit) {
    for (const LayerRecord& layer : step.layers) {
        const float most = peakOf(layer.norm.values);
        if (most > limit) return fmt::format("the output of layer {} has norm {:.4g}", layer.layer, most);
    }
    return "";
}

/// A hand-written loop has not shown its choice yet, so there the likeliest token stands for it.
std::string choiceUnderLimit(const StepRecord& step, double limit) {
    for (int64_t row = 0; row < std::ssize(step.rowRecords); ++row) {
        const TopK& top = step.rowRecords[row].top;
        if (top.ids.empty()) continue;
        const bool hasChosen = step.chosen[row] != kNoToken;
        const auto rank = hasChosen ? std::ranges::find(top.ids, step.chosen[row]) - top.ids.begin() : 0;
        const char* which = hasChosen ? "chosen" : "likeliest";
        // The trace has no figure for a token outside the list, so it may well be under the limit.
        if (rank == std::ssize(top.ids))
            return fmt::format("the chosen token is not among the {} likeliest", top.ids.size());
        if (top.probabilities[rank] < limit)
            return fmt::format("the {} token has probability {:.3g}", which, top.probabilities[rank]);
    }
    return "";
}

/// Reads each step from the trace, and says which breakpoint it hits.
class BreakpointWatcher {
public:
    BreakpointWatcher(const Path& path, const Advance& request, std::map<int64_t, std::string>& recentText,
                      const Progress& progress)
        : breakpoints_(request.breakpoints), recentText_(recentText), trace_(path, request.from.branch) {
        if (!breakpoints_.onFinding) return;
        checker_.catchUp(trace_, request.from.step + 1, progress);
        if (request.from.step + 1 == std::ssize(trace_.steps())) gatherGaps(request.from.step);
        known_ = checker_.verdict(trace_, gaps_).findings;
    }

    /// The first finding that is new since the last look, if that is a breakpoint. The other looks follow this one.
    std::optional<Finding> findingAt(const Stepped& stepped) {
        if (stepped.place.branch != trace_.branch()) {
            trace_ = TraceReader(trace_.path(), stepped.place.branch);
            std::erase_if(gaps_, [&](const ReferenceGap& gap) { return gap.step >= stepped.place.step; });
        }
        trace_.refresh();
        if (!breakpoints_.onFinding) return {};
        if (stepped.isJudged) gatherGaps(stepped.place.step);
        if (!checker_.catchUp(trace_, stepped.place.step + 1) && !stepped.isJudged) return {};
        const std::vector<Finding> earlier = std::exchange(known_, checker_.verdict(trace_, gaps_).findings);
        // A reference comes late, and what it adds to a known cause is no news.
        for (const Finding& finding : known_) {
            const auto isSame = [&](const Finding& old) {
                return old.rule == finding.rule && old.step == finding.step;
            };
            if (isAllowed(finding, breakpoints_.allowed)) continue;
            if (std::ranges::none_of(earlier, isSame) && (finding.follows.empty() || !stepped.isJudged)) return finding;
        }
        return {};
    }

    std::string hitAt(Place place) {
        const auto step = trace_.record(place.step);
        const std::string chosen = hitByChoice(*step);
        if (breakpoints_.onNonFinite &&
            std::ranges::any_of(step->layers, [](const auto& layer) { return layer.nonFinite > 0; }))
            return "a NaN or an infinity appeared";
        if (step->step == breakpoints_.step) return "it is the step that you asked for";
        std::string hit = chosen;
        if (hit.empty() && breakpoints_.stateNorm) hit = stateOverLimit(*step, *breakpoints_.stateNorm);
        if (hit.empty() && breakpoints_.layerNorm) hit = outputOverLimit(*step, *breakpoints_.layerNorm);
        if (hit.empty() && breakpoints_.probability) hit = choiceUnderLimit(*step, *breakpoints_.probability);
        return hit;
    }

private:
    /// The trace of a host that runs ahead holds later steps too.
    void gatherGaps(int64_t last) {
        for (ReferenceGap& gap : referenceGaps(trace_, gaps_.empty() ? 0 : gaps_.back().step + 1)) {
            if (gap.step <= last) gaps_.push_back(std::move(gap));
        }
    }

    std::string hitByChoice(const StepRecord& step) {
        std::string hit;
        for (int64_t row = 0; row < step.rows; ++row) {
            if (step.chosen[row] == kNoToken) continue;
            if (step.chosen[row] == breakpoints_.token) hit = fmt::format("token {} was chosen", step.chosen[row]);
            if (breakpoints_.text.empty()) continue;
            // Only a match that ends in the new token counts.
            std::string& text = recentText_[row];
            text.erase(0, text.size() - std::min(text.size(), breakpoints_.text.size() - 1));
            text += trace_.piece(step.model, step.chosen[row]).value_or("");
            if (text.find(breakpoints_.text) != std::string::npos)
                hit = fmt::format("\"{}\" was written", breakpoints_.text);
        }
        return hit;
    }

    const Breakpoints& breakpoints_;
    std::map<int64_t, std::string>& recentText_;
    TraceReader trace_;
    Checker checker_;
    std::vector<ReferenceGap> gaps_;
    std::vector<Finding> known_;
};

constexpr const char* kPaused = "Paused.";

/// Nothing if the run goes on.
std::optional<std::string> whyStopped(const Stepped& stepped, const std::optional<Finding>& finding,
                                      const std::string& hit) {
    const int64_t step = stepped.place.step;
    if (!stepped.news.empty()) return stepped.news;
    switch (stepped.end) {
        case Stepped::End::Failed: return fmt::format("Step {} failed. The cache was rolled back.", step);
        case Stepped::End::Eos: return "The model ended the sequence. Press Step to continue past the end.";
        case Stepped::End::Limit: return "The limit of new tokens is reached. Press Run to continue.";
        case Stepped::End::Exit:
        case Stepped::End::None: break;
    }
    if (finding) {
        return fmt::format("Stopped at step {}: a rule fired{}.", step,
                           finding->step == step ? "" : fmt::format(" for step {}", finding->step));
    }
    return hit.empty() ? std::nullopt : std::optional(fmt::format("Stopped at step {}: {}.", step, hit));
}

}  // namespace

DebugSession::DebugSession(std::shared_ptr<Target> target, Path trace, const RunOptions& options, const Path& earlier,
                           const Progress& progress)
    : target_(std::move(target)), trace_(std::move(trace)) {
    target_->begin(trace_, options, earlier, progress);
}

DebugSession::~DebugSession() {
    try {
        close();
    } catch (const std::exception& error) {
        log::debug(error.what());
    }
}

void DebugSession::close() {
    if (std::exchange(isOpen_, false) && target_->isAlive()) target_->end(trace_);
}

std::optional<std::string> DebugSession::waitForFirstStep(const Progress& progress) {
    target_->take({.next = [] { return std::nullopt; }}, progress);
    // Unless it waits with a model, it has ended, and a step brings word of how.
    if (const TraceReader found(trace_); !found.model().layers.empty() && found.steps().empty()) return std::nullopt;
    return advance({}, progress, [](Place) { return false; });
}

std::string DebugSession::advance(Advance request, const Progress& progress,
                                  const std::function<bool(Place)>& stepped) {
    finding_.reset();
    if (request.from != place()) recentText_.clear();
    // A single step stops anyway, but its token may begin the text that a later run looks for.
    if (request.once) request.breakpoints = {.text = request.breakpoints.text};
    std::optional<BreakpointWatcher> watcher;
    if (request.breakpoints != Breakpoints()) watcher.emplace(trace_, request, recentText_, progress);
    int64_t ordered = request.from.step;
    const auto next = [&]() -> std::optional<Steps::Order> {
        // No step is sent ahead of a stop that is known beforehand.
        if (ordered > request.from.step && (request.once || ordered == request.breakpoints.step)) return std::nullopt;
        std::ranges::copy(request.laterEdits.at(++ordered), std::back_inserter(request.tampering.edits));
        Steps::Order order{request.tampering, std::exchange(request.label, {})};
        request.tampering.dropFinished();
        return order;
    };
    std::optional<std::string> why;
    const auto hear = [&](const Stepped& step) {
        latest_ = step;
        hasExited_ = hasExited_ || step.end == Stepped::End::Exit;
        if (why) {
            stepped(place());
            return false;
        }
        stop_ = place();
        if (watcher) finding_ = watcher->findingAt(step);
        const std::string hit = watcher && step.end != Stepped::End::Exit ? watcher->hitAt(place()) : "";
        const bool goesOn = stepped(place());
        why = whyStopped(step, finding_, hit);
        if (step.end == Stepped::End::None && request.once) why = "";
        if (!why && !goesOn) why = kPaused;
        if (!why) report(progress, 0, 1);
        return !why;
    };
    target_->take({request.from, request.options, request.inputs, next, hear, request.mayRunAhead, request.resumes},
                  progress);
    if (why == kPaused) stop_ = place();
    if (stop_ == place()) return why.value_or("");
    return fmt::format("{} {} had run on to step {} by then.", why.value_or(""), target_->info().host->name(),
                       place().step);
}

}  // namespace genscope
