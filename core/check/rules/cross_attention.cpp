#include <fmt/format.h>

#include "core/base/strings.h"
#include "core/check/rule.h"

namespace genscope::rules {
namespace {

constexpr const char* kCross = "cross_attention";

/// What is wrong with one row's view of its source, or nothing.
std::string problemOf(const Evidence& seen, const CrossRead& read, int64_t row) {
    const StepRecord& step = seen.step;
    const SourceRecord& source = step.sources[row];
    const MaskRecord& mask = read.mask;
    // Some models add a few keys of their own.
    if (mask.keys > source.length && (source.length == 0 || mask.keys % source.length != 0)) return "";
    // One may pool its source, and then has fewer keys from its first step on.
    const StepRecord* last = seen.ledger.recent(0);
    const bool hadAll = last != nullptr && !last->cross.empty() && last->cross[0].mask.keys == source.length;
    if (mask.keys != source.length && !hadAll && (!source.padding || step.past == 0)) return "";
    if (mask.keys != source.length) {
        return fmt::format("has {}, where the encoder gave {}. {}", countOf(mask.keys, "key"),
                           countOf(source.length, "position"),
                           mask.keys < source.length
                               ? "Its cache has dropped part of the source, probably as it slides like the decoder's "
                                 "own. Give cross-attention a cache that keeps every key"
                               : "The source's keys are probably appended at each step. Store them once");
    }
    for (int64_t query = 0; query < mask.queries && source.padding; ++query) {
        if (step.originAt(row, query) == Origin::Padding) continue;
        const Runs visible = slotsSeen(mask, row, query);
        if (const Runs pads = intersect(visible, *source.padding); !pads.empty()) {
            return fmt::format(
                "sees positions {} of the source, which are padding: the encoder's mask does not reach "
                "the decoder. Pass it at every step, also along with encoder_outputs",
                formatRuns(pads));
        }
        if (const Runs due = subtract(Runs{{0, source.length}}, *source.padding); visible != due) {
            return fmt::format("does not see positions {} of the source. {}", formatRuns(subtract(due, visible)),
                               visible == Runs{{0, query + 1}}
                                   ? "It is masked causally, as only self-attention should be. Let it see all of them"
                                   : "It was probably given another mask than the encoder. Give both the same one");
        }
    }
    if (source.unmasked.empty()) return "";
    return fmt::format(
        "reads a source whose positions {} are pad tokens, which the encoder attended to, as no mask hid "
        "them. Pass the tokenizer's attention_mask",
        formatRuns(source.unmasked));
}

Outcome judgeCrossAttention(const Evidence& seen) {
    const StepRecord& step = seen.step;
    for (const CrossRead& read : step.cross) {
        const auto observe = [&](int64_t row, const std::string& problem) {
            const SourceRecord source = step.sources.empty() ? SourceRecord{read.mask.keys} : step.sources[row];
            return Observation{
                .facts = fmt::format("At step {}, the cross-attention{} in layer {} {}.", step.step, seen.ofRow(row),
                                     read.layers[0], problem),
                .layer = read.layers[0],
                .row = row,
                .marks = {{.row = row,
                           .mask = kCross,
                           .slots = subtract(Runs{{0, source.length}}, source.padding.value_or(source.unmasked))}}};
        };
        if (!read.stale.empty()) {
            const StaleKeys& stale = read.stale[0];
            return observe(stale.row,
                           fmt::format("reads keys that {} computed from another output of the encoder, so this one is "
                                       "never heard. The cross-attention cache was not reset. Make a new cache, both "
                                       "halves of it, for each input",
                                       stale.step ? fmt::format("step {}", *stale.step) : "an earlier step"));
        }
        for (int64_t row = 0; row < std::ssize(step.sources); ++row) {
            if (const std::string problem = problemOf(seen, read, row); !problem.empty()) return observe(row, problem);
        }
    }
    const bool isUnread = seen.model.hasEncoder && !step.failed && !step.sources.empty() && step.cross.empty();
    return isUnread ? unchecked("the cross-attention could not be read") : Outcome();
}

}  // namespace

Rule crossAttention() {
    return {.name = "cross-attention",
            .holdsWhen = "cross-attention sees all of this request's source, and none of its padding",
            .view = RuleView::Masks,
            .check = judgeCrossAttention,
            .isSafeWhenRedacted = true};
}

}  // namespace genscope::rules
