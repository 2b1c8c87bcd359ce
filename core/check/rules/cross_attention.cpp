#include <fmt/format.h>

#include "core/base/strings.h"
#include "core/check/rule.h"

namespace genscope::rules {
namespace {

constexpr const char* kCross = "cross_attention";

/// What is wrong with one row's view of its source, or nothing. The facts lack their subject.
Outcome problemOf(const Evidence& seen, const CrossRead& read, int64_t row) {
    const StepRecord& step = seen.step;
    const SourceRecord& source = step.sources[row];
    const MaskRecord& mask = read.mask;
    // Some models add a few keys of their own.
    if (mask.keys > source.length && (source.length == 0 || mask.keys % source.length != 0)) return {};
    // One may pool its source, and then has fewer keys from its first step on.
    const StepRecord* last = seen.ledger.recent(0);
    const bool hadAll = last != nullptr && !last->cross.empty() && last->cross[0].mask.keys == source.length;
    if (mask.keys != source.length && !hadAll && (!source.padding || step.past == 0)) return {};
    if (mask.keys != source.length) {
        const std::string facts = fmt::format("has {}, but the encoder produced {}.", countOf(mask.keys, "key"),
                                              countOf(source.length, "position"));
        if (mask.keys > source.length)
            return Observation{facts, "The source's keys are probably appended at each step.", "Store them once."};
        return Observation{facts, "Its cache dropped part of the source, probably through a sliding window.",
                           "Give cross-attention a cache that keeps every key."};
    }
    for (int64_t query = 0; query < mask.queries && source.padding; ++query) {
        if (step.originAt(row, query) == Origin::Padding) continue;
        const Runs visible = slotsSeen(mask, row, query);
        if (const Runs pads = intersect(visible, *source.padding); !pads.empty()) {
            return Observation{fmt::format("sees positions {} of the source, which are padding.", formatRuns(pads)),
                               "The encoder's attention mask does not reach the decoder.",
                               "Pass it at every step, even when you pass encoder_outputs."};
        }
        if (const Runs due = subtract(Runs{{0, source.length}}, *source.padding); visible != due) {
            const std::string facts =
                fmt::format("does not see positions {} of the source.", formatRuns(subtract(due, visible)));
            if (visible != Runs{{0, query + 1}})
                return Observation{facts, "", "Give it the same attention mask as the encoder."};
            return Observation{facts, "It has a causal mask, like self-attention.", "Let it see the whole source."};
        }
    }
    if (source.unmasked.empty()) return {};
    return Observation{fmt::format("reads a source with pad tokens at positions {}.", formatRuns(source.unmasked)),
                       "No mask hid the padding, so the encoder attended to it.",
                       "Pass the tokenizer's attention mask."};
}

Outcome judgeCrossAttention(const Evidence& seen) {
    const StepRecord& step = seen.step;
    for (const CrossRead& read : step.cross) {
        const auto observe = [&](int64_t row, const Observation& problem) {
            const SourceRecord source = step.sources.empty() ? SourceRecord{read.mask.keys} : step.sources[row];
            return Observation{
                .facts = fmt::format("At step {}, the cross-attention{} in layer {} {}", step.step, seen.ofRow(row),
                                     read.layers[0], problem.facts),
                .cause = problem.cause,
                .fix = problem.fix,
                .layer = read.layers[0],
                .row = row,
                .marks = {{.row = row,
                           .mask = kCross,
                           .slots = subtract(Runs{{0, source.length}}, source.padding.value_or(source.unmasked))}}};
        };
        if (!read.stale.empty()) {
            const StaleKeys& stale = read.stale[0];
            const std::string facts =
                fmt::format("reads keys that {} computed from another encoder output, so it ignores this input.",
                            stale.step ? fmt::format("step {}", *stale.step) : "an earlier step");
            return observe(stale.row, {facts, "The cross-attention cache was not reset.",
                                       "Create a new self-attention and cross-attention cache for each input."});
        }
        for (int64_t row = 0; row < std::ssize(step.sources); ++row) {
            if (const Outcome problem = problemOf(seen, read, row)) return observe(row, *problem);
        }
    }
    const bool isUnread = seen.model.hasEncoder && !step.failed && !step.sources.empty() && step.cross.empty();
    return isUnread ? unchecked("the cross-attention could not be read") : Outcome();
}

}  // namespace

Rule crossAttention() {
    return {.name = "cross-attention",
            .holdsWhen = "cross-attention sees all of this request's encoder output, and none of its padding",
            .view = RuleView::Masks,
            .check = judgeCrossAttention,
            .isSafeWhenRedacted = true};
}

}  // namespace genscope::rules
