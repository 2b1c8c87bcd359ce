#include <algorithm>

#include <fmt/format.h>

#include "core/base/strings.h"
#include "core/check/prompt_match.h"
#include "core/check/visibility.h"

namespace genscope::rules {
namespace {

/// One sequence's attention in one kind of layer.
struct Attention {
    const Evidence& evidence;
    const LayerMask& taken;
    const FedSequence& sequence;
    KeyRead read;

    bool sees(const char* kind) const { return std::ranges::count(read.strays, kind, &StrayKeys::kind) > 0; }
};

struct Query {
    int64_t slot;
    Runs seen;  // padding and unknown slots aside
    Runs due;

    Runs missing() const { return subtract(due, seen); }
    Runs extra() const { return subtract(seen, due); }
};

/// Chunks are counted from the first real token. Nothing if that is not known, or padding lies among the tokens.
std::optional<int64_t> chunkStart(const LayerMask& taken, const History& held, int64_t slot) {
    const int64_t first = held.padding.empty() ? 0 : held.padding[0].end;
    if (taken.chunk.value_or(0) < 1 || held.first > 0 || countIn(held.padding) != first || slot < first)
        return std::nullopt;
    return slot - ((slot - first) % *taken.chunk);
}

Query queryOf(const Attention& attention, int64_t offset) {
    const auto& [evidence, taken, sequence, read] = attention;
    const History& held = *sequence.held;
    const int64_t slot = sequence.past + offset;
    const int64_t oldest = std::max(held.first, taken.window ? slot - *taken.window + 1 : 0);
    const int64_t end = evidence.step.seesAhead.empty() ? taken.mask->firstKey + taken.mask->keys : slot + 1;
    const Runs visible =
        intersect(slotsSeen(*taken.mask, sequence.row, sequence.begin + offset), Runs{{held.first, end}});
    Query query{slot, subtract(visible, held.padding), subtract(Runs{{oldest, slot + 1}}, held.padding)};
    const std::string& kind = taken.mask->kind;
    if (const auto start = chunkStart(taken, held, slot)) {
        query.due = {{*start, slot + 1}};
    } else if (kind != kFullAttention && kind != kSlidingAttention) {
        // Sparse layers see a part of the past that only they know.
        query.due = intersect(query.due, query.seen);
    }
    return query;
}

/// A cache that means to hold a whole window, and falls just short of it.
bool rollsEarly(const Attention& attention, const Query& query) {
    const Runs missing = query.missing();
    return attention.taken.window && !missing.empty() && holds(attention.read.lost, missing[0].begin) &&
           missing[0].begin == query.due[0].begin && missing.back().end <= attention.sequence.past &&
           (attention.sees(kUnwritten) || (countIn(missing) == 1 && countIn(query.due) == *attention.taken.window));
}

/// Why the keys that a query misses may be missed on purpose, or nothing.
const char* excuseFor(const Attention& attention, const Query& query) {
    constexpr int64_t kMostSinks = 4;
    const Runs missing = query.missing();
    if (!query.extra().empty() || holds(missing, query.slot) || rollsEarly(attention, query)) return nullptr;
    if (subtract(missing, attention.read.lost).empty() && missing.back().end <= attention.sequence.past)
        return "keys were evicted from the KV cache, perhaps on purpose, so only the remaining keys were checked";
    const bool isWindow = missing.size() == 1 && missing[0].begin <= query.due[0].begin + kMostSinks &&
                          missing[0].end < query.slot &&
                          (missing[0].begin == query.due[0].begin || countIn(query.seen) > kMostSinks);
    if (attention.taken.mayHaveWindow && isWindow)
        return "a layer hides its older keys, but the model does not declare the size of its sliding window";
    return nullptr;
}

/// Its facts add to what the query sees.
Observation diagnose(const Attention& attention, const Query& query) {
    const auto& [evidence, taken, sequence, read] = attention;
    const Runs extra = query.extra();
    const int64_t window = taken.window.value_or(0);
    if (!extra.empty() && extra.back().end > query.slot + 1) {
        return {"It sees future tokens.", "The attention mask is not causal.",
                "Mask every later key, and check for an inverted mask. For a prefix LM, allow this rule."};
    }
    if (taken.chunk && !query.seen.empty() && holds(query.seen, query.slot)) {
        const bool countsPadding = !sequence.held->padding.empty() && query.seen[0].begin % *taken.chunk == 0;
        const std::string facts = fmt::format(
            "The layer attends within chunks of {}, but the mask puts the chunk boundary elsewhere.", *taken.chunk);
        if (!countsPadding) return {facts, "", "Take the offset of the keys from what the KV cache holds."};
        return {facts, "The chunks are counted from the start of the padding.",
                "Count them from the row's first real token."};
    }
    if (!extra.empty()) {
        return {fmt::format("It sees {} beyond the sliding window of {}, which includes the query's own key.",
                            countOf(countIn(extra), "key"), window),
                fmt::format("The window is not applied at this step, or is off by {}.", countIn(extra)),
                "Keep a key only if query - key < window."};
    }
    if (rollsEarly(attention, query)) {
        return {fmt::format("The KV cache dropped {}, still inside the sliding window of {}.",
                            describeSlots(query.missing()), window),
                "The cache probably rolls too early.", "Drop a key only once the sequence is longer than the window."};
    }
    if (holds(read.lost, query.slot)) {
        return {"Its own key is missing from the keys that attention received.",
                "The KV cache is probably read before it is written, or sliced one short.",
                "Write the new keys first, and read up to the last of them."};
    }
    const int64_t topLeftEnd = taken.mask->firstKey + query.slot - sequence.past + 1;
    if (sequence.past > 0 && (query.seen.empty() ? sequence.fed > 1 : query.seen.back().end == topLeftEnd)) {
        return {.cause = "The causal mask is aligned to the top left, as if the KV cache were empty.",
                .fix = "Offset it by the cache length, which is_causal does not do when keys outnumber queries."};
    }
    if (evidence.step.pool && query.seen.size() == 1 && query.seen[0].end == query.slot + 1) {
        return {fmt::format("The kernel uses a sliding window of {}, but the configuration gives this layer {}.",
                            countIn(query.seen), taken.window ? fmt::format("a window of {}", window) : "none"),
                "", "Take each layer's window from its own layer type."};
    }
    return {"The attention mask hides part of its past.", "",
            "Build the mask for the whole sequence, and do not mark real tokens as padding. If you hide keys on "
            "purpose, allow this rule."};
}

/// The facts only name what the query sees.
Observation describeStrays(const Attention& attention, const StrayKeys& strays) {
    const std::string slots = describeSlots(strays.places) + " of the KV cache";
    if (strays.kind == kUnwritten) {
        const std::string facts = slots + ", where nothing was written";
        if (attention.taken.mask->implied.empty()) {
            return {facts, "The attention mask and the write position disagree.",
                    "Write each key right after the previous one, and mask the rest of the buffer."};
        }
        return {facts, "No mask was passed, so the query attends to all keys.",
                "Mask the unwritten slots, or pass only the filled ones to attention."};
    }
    if (strays.kind == kRepeated)
        return {"some keys twice, the second time in " + slots, "They were probably appended twice.",
                "Store each position once."};
    return {fmt::format("{}, which {} wrote for another sequence", slots,
                        strays.step ? fmt::format("step {}", *strays.step) : "this step"),
            "Stale or shared slots are not masked.", "Let each sequence see only the slots that it wrote."};
}

Outcome judgeStrays(const Attention& attention) {
    const auto& [evidence, taken, sequence, read] = attention;
    for (const StrayKeys& strays : read.strays) {
        if (strays.kind == kUnknownKey) continue;
        const int64_t slot = sequence.past + strays.query;
        const Observation what = describeStrays(attention, strays);
        return Observation{
            .facts = fmt::format("At step {}, the query at slot {}{} in layer {} sees {}.", evidence.step.step, slot,
                                 evidence.of(sequence), taken.layer, what.facts),
            .cause = what.cause,
            .fix = what.fix,
            .layer = taken.layer,
            .row = sequence.row,
            .marks = {{.row = sequence.row,
                       .slot = slot,
                       .mask = taken.mask->kind,
                       .slots = queryOf(attention, strays.query).due}}};
    }
    if (attention.sees(kUnknownKey)) return unchecked("attention saw keys that no recorded step wrote");
    return {};
}

/// A prompt that is seen both ways ends where the request's does, also if drafts are fed with it.
Outcome judgeDrafts(const Attention& attention) {
    const auto& [evidence, taken, sequence, read] = attention;
    const Prompt* prompt =
        sequence.asked != nullptr && hasDrafts(*sequence.asked) ? promptOf(evidence, sequence) : nullptr;
    const int64_t end = prompt == nullptr ? 0 : prompt->past + std::ssize(prompt->ids);
    if (evidence.step.seesAhead.empty() || end <= sequence.past || end >= endOf(sequence)) return {};
    const Runs drafts = intersect(slotsSeen(*taken.mask, sequence.row, sequence.begin + end - 1 - sequence.past),
                                  Runs{{end, endOf(sequence)}});
    if (drafts.empty()) return {};
    return Observation{
        .facts =
            fmt::format("At step {}, the prompt's last query, at slot {} in layer {}, sees the draft tokens in {}.",
                        evidence.step.step, end - 1, taken.layer, describeSlots(drafts)),
        .cause = "The model attends to its prompt in both directions, and treats its whole first step as the prompt.",
        .fix = "Mark only the prompt as the prefix.",
        .layer = taken.layer,
        .row = sequence.row,
        .marks = {{.row = sequence.row, .slot = end - 1, .mask = taken.mask->kind, .slots = {{0, end}}}}};
}

/// Tokens that see one another both ways lie together, as those of one image or of a prefix do.
Outcome judgeBlocks(const Attention& attention) {
    const auto& [evidence, taken, sequence, read] = attention;
    const bool isDense = taken.mask->kind == kFullAttention || taken.mask->kind == kSlidingAttention;
    for (int64_t offset = 0; offset < sequence.fed && isDense && !evidence.step.seesAhead.empty(); ++offset) {
        const int64_t slot = sequence.past + offset;
        const Runs later = subtract(Runs{{slot + 1, endOf(sequence)}}, sequence.held->padding);
        const Runs ahead = intersect(slotsSeen(*taken.mask, sequence.row, sequence.begin + offset), later);
        const Runs hidden = subtract(later, ahead);
        if (!sequence.at(offset).isRow() || ahead.empty() || hidden.empty() || hidden[0].begin > ahead.back().begin)
            continue;
        const Runs beyond = intersect(ahead, Runs{{hidden[0].end, endOf(sequence)}});
        if (!sequence.held->at(beyond[0].begin).isRow()) continue;
        return Observation{
            .facts = fmt::format(
                "At step {}, the query at slot {}{} in layer {} belongs to an image. It sees a later image in {}, "
                "but not the text between them, in {}.",
                evidence.step.step, slot, evidence.of(sequence), taken.layer, describeSlots(beyond),
                describeSlots({hidden[0]})),
            .cause = "The mask lets all image tokens see one another, and not only those of the same image.",
            .fix = "Number the images, and open the mask only between tokens with the same number.",
            .layer = taken.layer,
            .row = sequence.row,
            .marks = {{.row = sequence.row,
                       .slot = slot,
                       .mask = taken.mask->kind,
                       .slots = subtract(Runs{{0, hidden[0].begin}}, sequence.held->padding)}}};
    }
    return {};
}

Outcome judge(const Attention& attention) {
    const auto& [evidence, taken, sequence, read] = attention;
    if (Outcome drafts = judgeDrafts(attention)) return drafts;
    if (Outcome blocks = judgeBlocks(attention)) return blocks;
    Outcome outcome;
    Outcome doubt;
    for (int64_t offset = 0; offset < sequence.fed; ++offset) {
        if (!sequence.at(offset).isContent()) continue;
        const Query query = queryOf(attention, offset);
        if (query.seen == query.due) continue;
        if (const char* excuse = excuseFor(attention, query)) {
            doubt = unchecked(excuse);
            continue;
        }
        if (!outcome) {
            outcome = diagnose(attention, query);
            outcome->facts = fmt::format(
                "At step {}, the query at slot {}{} in layer {} sees {}{}, but it should see {}.{}{}",
                evidence.step.step, query.slot, evidence.of(sequence), taken.layer,
                countIn(query.seen) == 1 ? "only " : "", query.seen.empty() ? "no keys" : describeSlots(query.seen),
                describeSlots(query.due), outcome->facts.empty() ? "" : " ", outcome->facts);
            outcome->layer = taken.layer;
            outcome->row = sequence.row;
        }
        if (outcome->marks.size() == kMaxMarks) break;
        outcome->marks.push_back(
            {.row = sequence.row, .slot = query.slot, .mask = taken.mask->kind, .slots = query.due});
    }
    if (outcome) return outcome;
    Outcome strays = judgeStrays(attention);
    return strays ? strays : doubt;
}

Outcome judgeMaskCausality(const Evidence& seen) {
    Outcome doubt;
    for (const LayerMask& taken : attentionMasks(seen.step, seen.model)) {
        Outcome outcome = gravestAmong(seen, [&](const FedSequence& sequence) {
            const KeyRead* read = findRead(*taken.mask, sequence.index);
            return judge({seen, taken, sequence, read == nullptr ? KeyRead() : *read});
        });
        if (outcome && !outcome->isUnchecked) return outcome;
        if (outcome) doubt = outcome;
    }
    const bool unread = std::ranges::any_of(seen.step.layers, [&](const LayerRecord& layer) {
        const std::string& kind = seen.model.layers[layer.layer].mask;
        return !layer.mask && !kind.empty() && kind != kRecurrent && !seen.failedIn(layer.layer);
    });
    if (unread) return unchecked("the mask of an attention layer could not be read");
    if (!doubt && !seen.step.seesAhead.empty())
        return unchecked("queries may see later keys, because " + seen.step.seesAhead);
    return doubt;
}

}  // namespace

Rule maskCausality() {
    return {.name = "mask-causality",
            .holdsWhen = "each query attends to all earlier tokens within its window, and to no later token",
            .view = RuleView::Masks,
            .causes = {"input-continuity", "position-count", "cache-growth", "mask-shape", "mask-padding",
                       "position-continuity"},
            .check = judgeMaskCausality,
            .isSafeWhenRedacted = true};
}

}  // namespace genscope::rules
