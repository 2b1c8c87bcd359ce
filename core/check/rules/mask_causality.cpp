#include <algorithm>

#include <fmt/format.h>

#include "core/check/rule.h"
#include "core/check/visibility.h"

namespace genscope::rules {
namespace {

struct Query {
    int64_t slot;
    Runs seen;  // padding and unknown slots aside
    Runs due;
};

Query queryOf(const Evidence& seen, const LayerMask& taken, int64_t row, int64_t index) {
    const HeldRow& held = seen.row(row);
    const int64_t slot = seen.step.past + index;
    const int64_t oldest = std::max(held.first, taken.window ? slot - *taken.window + 1 : 0);
    const int64_t end = seen.step.seesAhead.empty() ? taken.mask->firstKey + taken.mask->keys : slot + 1;
    const Runs visible = intersect(seenSlots(*taken.mask, row, index), Runs{{held.first, end}});
    Query query{slot, subtract(visible, held.padding), subtract(Runs{{oldest, slot + 1}}, held.padding)};
    const std::string& kind = taken.mask->kind;
    // Chunked and sparse layers see a part of the past that only they know.
    if (kind != kFullAttention && kind != kSlidingAttention) query.due = intersect(query.due, query.seen);
    return query;
}

/// Packed sequences and speculation trees: the query sees one key for each position from a start up to its own.
bool followsPositions(const Query& query, const HeldRow& held, const LayerMask& taken) {
    if (query.seen.empty() || query.seen.back().end != query.slot + 1) return false;
    const int64_t root = query.seen.front().begin;
    const auto& first = held.at(root).position;
    const auto& own = held.at(query.slot).position;
    if (!first || !own || *own - *first + 1 != countIn(query.seen)) return false;
    if (taken.window && countIn(query.seen) > *taken.window) return false;
    const auto before = held.realBefore(root);
    const bool fillsWindow = taken.window && countIn(query.seen) == *taken.window;
    return *first == 0 || root == query.due.front().begin || !before || !held.knows(*before) || fillsWindow;
}

std::string diagnose(const Query& query, const StepRecord& step, const LayerMask& taken) {
    const Runs extra = subtract(query.seen, query.due);
    if (!extra.empty() && extra.back().end > query.slot + 1) {
        return "It sees its future. The mask probably lacks its causal part, or has its sense inverted. Hide every "
               "later key. If this is a prefix LM on purpose, allow this rule";
    }
    if (!extra.empty()) {
        return fmt::format(
            "The window is {} keys, the query's own included, so the comparison that builds it is "
            "probably off by {}. Keep a key only if query - key < window",
            taken.window.value_or(0), countIn(extra));
    }
    const int64_t topLeftEnd = taken.mask->firstKey + query.slot - step.past + 1;
    if (step.past > 0 && step.fed > 1 && (query.seen.empty() || query.seen.back().end == topLeftEnd)) {
        return "The causal triangle is aligned to the top left, as if the cache were empty, which is what is_causal "
               "does when there are more keys than queries. Shift it by the cache's length";
    }
    return "Part of its past is hidden. The mask was probably built for a shorter sequence, or marks real tokens as "
           "padding. Let it see every real key in its window. If keys are hidden on purpose, allow this rule";
}

Outcome judge(const Evidence& seen, const LayerMask& taken, int64_t row) {
    const StepRecord& step = seen.step;
    Outcome outcome;
    for (int64_t index = 0; index < step.fed; ++index) {
        if (!seen.fed(row, index).isContent()) continue;
        const Query query = queryOf(seen, taken, row, index);
        if (query.seen == query.due || followsPositions(query, seen.row(row), taken)) continue;
        if (!outcome) {
            outcome = {.message = fmt::format("At step {}, the query at slot {}{} sees {} in layer {}, where it "
                                              "should see {}. {}.",
                                              step.step, query.slot, seen.ofRow(row),
                                              (countIn(query.seen) == 1 ? "only slot "
                                               : query.seen.empty()     ? ""
                                                                        : "slots ") +
                                                  formatRuns(query.seen),
                                              taken.layer, formatRuns(query.due), diagnose(query, step, taken)),
                       .layer = taken.layer,
                       .row = row};
        }
        if (outcome->marks.size() == kMaxMarks) break;
        outcome->marks.push_back({.row = row, .slot = query.slot, .mask = taken.mask->kind, .slots = query.due});
    }
    return outcome;
}

}  // namespace

Outcome maskCausality(const Evidence& seen) {
    for (const LayerMask& taken : attentionMasks(seen.step, seen.model)) {
        for (int64_t row = 0; row < seen.step.rows; ++row) {
            if (Outcome outcome = judge(seen, taken, row)) return outcome;
        }
    }
    const bool unread = std::ranges::any_of(seen.step.layers, [&](const LayerRecord& layer) {
        const std::string& kind = seen.model.layers[layer.layer].mask;
        return !layer.mask && !kind.empty() && kind != kRecurrent && !seen.failedIn(layer.layer);
    });
    return unread ? unchecked("the mask of an attention layer could not be read") : Outcome();
}

}  // namespace genscope::rules
