#include <algorithm>
#include <array>
#include <set>

#include <fmt/format.h>

#include "core/base/strings.h"
#include "core/check/prompt_match.h"
#include "core/check/visibility.h"

namespace genscope::rules {
namespace {

using Entries = std::span<const Entry>;

Observation observe(const FedSequence& sequence, int64_t slot, std::string facts, Cause why, std::string expected,
                    std::string found) {
    const Mark mark{.row = sequence.row, .slot = slot, .expected = std::move(expected), .seen = std::move(found)};
    return withCause(std::move(why), {.facts = std::move(facts), .row = sequence.row, .marks = {mark}});
}

/// Then the tokens do not show whether an image or a clip has arrived.
bool takesMediaAside(const Evidence& seen) {
    return seen.model.hasEncoder || !seen.step.cross.empty() || !seen.step.sideInputs.empty();
}

Cause whyBare(const Evidence& seen, const FedSequence& sequence, const std::string& kind, int64_t replaced) {
    if (replaced > 0) {
        return {fmt::format("There are fewer features than placeholders, and only {} could be replaced.", replaced),
                fmt::format("Build the placeholders and the features from the same {}.", kind)};
    }
    if (const RequestAttachment* given = findMedia(seen.step.attachments)) {
        return {fmt::format("The model was given {}, but did not insert its features.", given->name),
                "Check the token id that the model uses to find the placeholders."};
    }
    if (const auto* asked = sequence.asked != nullptr ? findMedia(sequence.asked->attachments) : nullptr) {
        return {fmt::format("The request has {}, but it was not passed on to this step{}.", asked->name,
                            sequence.past > 0 ? ", probably because the cache is not empty" : ""),
                sequence.past > 0 ? "Pass it with every step that feeds placeholders, or put it in the cached prefix."
                                  : "Return it from prepare_inputs_for_generation."};
    }
    if (const FedEmbedding* row = seen.step.findEmbedding(sequence.row, sequence.begin);
        row != nullptr && !row->computed) {
        return {"The features were never written into the caller's inputs_embeds.",
                "Write them into those rows, and keep the result: masked_scatter returns a new tensor."};
    }
    return {fmt::format("The model was given no {}.", kind),
            "Pass everything that the processor returns, not only the ids."};
}

Outcome bare(const Evidence& seen, const FedSequence& sequence) {
    const SpecialTokens& tokens = seen.model.tokens;
    if (tokens.placeholders.empty() || takesMediaAside(seen)) return {};
    const Prompt* prompt = promptOf(seen, sequence);
    const Placeholder* placeholder = nullptr;
    Runs slots;
    for (int64_t offset = 0; offset < sequence.fed; ++offset) {
        const Entry& entry = sequence.at(offset);
        // A model may also generate one.
        const bool isAsked = prompt != nullptr ? sequence.past + offset < prompt->past + std::ssize(prompt->ids)
                                               : sequence.fed > 1 && entry.origin != Origin::Generated;
        const Placeholder* found = isAsked && entry.isContent() ? findPlaceholder(tokens, entry.id) : nullptr;
        if (found == nullptr) continue;
        placeholder = found;
        extend(slots, sequence.past + offset);
    }
    if (placeholder == nullptr) return {};
    const int64_t replaced = std::ranges::count_if(sequence.fedEntries(), &Entry::isRow);
    // Beside rows, a token that is only spelled like a placeholder may be the mark that opens them.
    if (!placeholder->isDeclared && replaced > 0 && countIn(slots) == std::ssize(slots)) return {};
    Observation observation = observe(
        sequence, slots[0].begin,
        fmt::format("Step {} fed {} in {}{} with the placeholder token's own embedding instead of {} features.",
                    seen.step.step, countOf(countIn(slots), placeholder->kind + " placeholder"), describeSlots(slots),
                    seen.of(sequence), placeholder->kind),
        whyBare(seen, sequence, placeholder->kind, replaced), placeholder->kind + " features", "a bare placeholder");
    observation.isWarning = countIn(slots) == 1 && findMedia(seen.step.attachments) == nullptr;
    if (observation.isWarning) observation.fix += " If the token is in the text on purpose, ignore this warning.";
    return observation;
}

/// The engine's trace holds the rows that it was given.
Outcome neverInjected(const Evidence& seen, const FedSequence& sequence) {
    const Entries input = seen.ledger.input(sequence.row);
    int64_t next = input.empty() ? 0 : seen.ledger.taken(sequence);
    for (int64_t offset = 0; offset < sequence.fed && next < std::ssize(input); ++offset) {
        const Entry& entry = sequence.at(offset);
        if (!entry.isContent()) continue;
        const Entry& due = input[next++];
        if (entry.sameAs(due)) continue;
        if (!due.isRow() || !seen.step.embeddings.empty()) return {};
        return observe(sequence, sequence.past + offset,
                       fmt::format("Step {} fed a placeholder token in slot {}{}, expected {}.", seen.step.step,
                                   sequence.past + offset, seen.of(sequence), due.describe()),
                       {"The decoder embeds the placeholders itself, so the embedding rows never reach it.",
                        "Insert the rows after the embedding lookup."},
                       due.describe(), "a bare placeholder");
    }
    return {};
}

/// All of the prompt has been fed, and no row of any sequence came from the request's image or clip.
Outcome unplaced(const Evidence& seen) {
    const FedSequence& first = seen.sequences()[0];
    const RequestAttachment* media =
        findMedia(first.asked != nullptr ? first.asked->attachments : seen.step.attachments);
    // A model without placeholders has its own way in.
    if (media == nullptr || seen.model.tokens.placeholders.empty() || takesMediaAside(seen) || seen.step.failed ||
        seen.step.ids.shape.size() != 2)
        return {};
    const Prompt* prompt = promptOf(seen, first);
    const int64_t last = prompt != nullptr ? prompt->past + std::ssize(prompt->ids) - 1 : 0;
    if (!Range{first.past, endOf(first)}.contains(last)) return {};
    const auto showsMedia = [&](const Entry& entry) {
        return entry.id == kNoToken || (entry.standsFor != kNoToken && entry.standsFor != entry.id) ||
               findPlaceholder(seen.model.tokens, entry.id) != nullptr;
    };
    for (const FedSequence& sequence : seen.sequences()) {
        if (sequence.held->first > 0 || std::ranges::any_of(sequence.held->entries, showsMedia)) return {};
    }
    return observe(first, first.past,
                   fmt::format("At step {}, the decoder is fed only text, so the {} in {} never reaches it.",
                               seen.step.step, media->kind, media->name),
                   {fmt::format("The prompt has no placeholder for the {}.", media->kind),
                    "Build the ids with the processor, from a text that marks where it goes."},
                   media->kind + " features", "only text");
}

Outcome leftOver(const Evidence& seen) {
    const StepRecord& step = seen.step;
    const int64_t fed = std::ranges::count(step.ids.values, kNoToken);
    if (!step.scatter || step.scatter->rows <= step.scatter->places || fed != step.scatter->places ||
        step.embeddings.empty())
        return {};
    // Features may be padded to a fixed number, and a chunk of a prompt takes only its share.
    return Observation{
        .facts = fmt::format(
            "At step {}, {} of features were scattered into {}, so the last {} never reach the decoder.", step.step,
            countOf(step.scatter->rows, "row"), countOf(fed, "placeholder"), step.scatter->rows - fed),
        .cause = "masked_scatter silently drops the extra rows.",
        .fix = "Give the prompt one placeholder for each row, unless the extra rows are only padding.",
        .isWarning = true};
}

Outcome adapterLeftOut(const Evidence& seen, const FedSequence& sequence) {
    const RequestAttachment* soft = findAdapter(seen, sequence, "soft_prompt");
    const RequestAttachment* adapter = soft != nullptr ? soft : findAdapter(seen, sequence, "prefix");
    if (adapter == nullptr || sequence.past > 0 || sequence.guessed || seen.model.hasEncoder) return {};
    if (soft != nullptr && std::ranges::count(sequence.fedEntries(), kNoToken, &Entry::id) > 0) return {};
    // One that starts out as a text's embeddings looks like tokens.
    const Prompt* prompt = promptOf(seen, sequence);
    if (soft != nullptr && (prompt == nullptr || sequence.fed > std::ssize(prompt->ids))) return {};
    return observe(
        sequence, 0,
        fmt::format("Step {} starts the sequence{} without the adapter's {} of {}, which never reaches the decoder.",
                    seen.step.step, seen.of(sequence), soft != nullptr ? "soft prompt" : "prefix",
                    countOf(adapter->shape[0], "virtual token")),
        {.fix =
             "Feed the adapter's virtual tokens whenever the cache is empty, also if the cache object already exists."},
        "virtual tokens", "the prompt");
}

/// The sequence opens with embedding rows, and they come again.
Outcome fedAgain(const Evidence& seen, const FedSequence& sequence) {
    const Entries entries = sequence.held->entries;
    const auto isInjected = [](const Entry& entry) { return entry.isRow() && entry.standsFor == kNoToken; };
    if (seen.ledger.knowsInput() || seen.step.embeddings.empty()) return {};
    const RequestAttachment* soft = findAdapter(seen, sequence, "soft_prompt");
    const auto first = soft != nullptr ? entries.begin() : std::ranges::find_if(entries, isInjected);
    const int64_t begin = sequence.held->first + (first - entries.begin());
    for (const int64_t slot : {sequence.past, soft != nullptr ? begin + soft->shape[0] : sequence.past}) {
        int64_t count = 0;
        while (slot >= sequence.past && begin + count < slot && sequence.held->knows(slot + count) &&
               first[count].digest != Digest{} && first[count].digest == sequence.held->at(slot + count).digest &&
               (soft != nullptr ? count < soft->shape[0] : isInjected(first[count])))
            ++count;
        // Where all that the cache holds comes again, the whole input was not cut: input-continuity says so.
        const bool isWhole = soft != nullptr ? count == soft->shape[0]
                                             : count > 1 && first[0].digest != first[1].digest &&
                                                   !(begin == 0 && sequence.fed >= sequence.past &&
                                                     sequence.at(sequence.past - 1).sameAs(entries[sequence.past - 1]));
        if (count == 0 || !isWhole) continue;
        const std::string what = soft != nullptr ? "the soft prompt's " + countOf(count, "virtual token")
                                                 : "the prefix of " + countOf(count, "embedding row");
        const Cause why =
            soft == nullptr
                ? Cause{.fix = "Prepend them only to an empty cache, not at each call, unless they repeat on purpose."}
            : sequence.past > 0 ? Cause{"The adapter's forward prepends them at each call.",
                                        "Decode through its base model, or use generate."}
                                : Cause{"The caller and the adapter both prepend them.", "Let only the adapter do it."};
        Observation observation = observe(
            sequence, slot,
            fmt::format("Step {} fed {} again at slot {}{}, but the sequence already holds them from slot {} on.",
                        seen.step.step, what, slot, seen.of(sequence), begin),
            why, "new tokens", "the same rows again");
        observation.isWarning = soft == nullptr;
        return observation;
    }
    return {};
}

/// The first stretch that an image or a video fills in this step.
Range pictureIn(const Evidence& seen, const FedSequence& sequence) {
    const auto isPicture = [&](const Entry& entry) {
        const Placeholder* placeholder = entry.isRow() ? findPlaceholder(seen.model.tokens, entry.standsFor) : nullptr;
        return placeholder != nullptr && placeholder->kind != "audio";
    };
    const Entries fed = sequence.fedEntries();
    const auto begin = std::ranges::find_if(fed, isPicture);
    return {begin - fed.begin(), std::find_if_not(begin, fed.end(), isPicture) - fed.begin()};
}

Outcome misshapen(const Evidence& seen, const FedSequence& sequence) {
    const Range picture = pictureIn(seen, sequence);
    if (picture.size() < 2) return {};
    const Range slots{sequence.past + picture.begin, sequence.past + picture.end};
    const std::string where = fmt::format("slots {}{}", formatRuns(Runs{slots}), seen.of(sequence));
    const auto isFlat = [](const Entry& entry) { return entry.position.has_value(); };
    if (seen.model.positionAxes > 1 &&
        std::ranges::all_of(sequence.fedEntries().subspan(picture.begin, picture.size()), isFlat)) {
        return observe(sequence, slots.begin,
                       fmt::format("Step {} gave text position ids to the image in {}. They are the same on all {} "
                                   "axes, but M-RoPE expects each patch's row and column.",
                                   seen.step.step, where, seen.model.positionAxes),
                       {.fix = "Pass the grid and token types from the processor, and no position ids of your own."},
                       "rows and columns", "one count");
    }
    const std::vector<LayerMask> masks = attentionMasks(seen.step, seen.model);
    const auto seesAhead = [&](const LayerMask& taken) {
        return holds(slotsSeen(*taken.mask, sequence.row, sequence.begin + picture.begin), slots.begin + 1);
    };
    if (seen.model.imageMarker.empty() || masks.empty() || std::ranges::any_of(masks, seesAhead)) return {};
    const bool isGiven = std::ranges::count(seen.step.inputs, seen.model.imageMarker, &InputRecord::path) > 0;
    const std::string finds = "The model finds the image tokens by " + seen.model.imageMarker;
    return observe(sequence, slots.begin,
                   fmt::format("At step {}, the image tokens in {} have a causal mask, but this model expects them to "
                               "see each other in both directions.",
                               seen.step.step, where),
                   isGiven ? Cause{finds + ", which did not affect this step's attention mask.",
                                   "Mark the image tokens in it, and do not pass a 4D mask."}
                           : Cause{finds + ", which this step was not given.", "Pass it on from the processor."},
                   "the whole image seen", "a causal mask");
}

/// Padding repeats one row, so rows that all differ are content.
Outcome maskedOut(const Evidence& seen, const FedSequence& sequence) {
    std::set<Digest> hidden;
    Runs slots;
    for (int64_t offset = 0; offset < sequence.fed && !seen.step.embeddings.empty(); ++offset) {
        const Entry& entry = sequence.at(offset);
        if (entry.isRow()) return {};
        if (!entry.isPadding() || entry.id != kNoToken) continue;
        if (!hidden.insert(entry.digest).second) return {};
        extend(slots, sequence.past + offset);
    }
    if (hidden.size() < 2 || std::ranges::none_of(sequence.fedEntries(), &Entry::isContent)) return {};
    Observation observation = observe(
        sequence, slots[0].begin,
        fmt::format(
            "At step {}, the attention mask hides all {} in slots {}{} as if they were padding, so no query sees them.",
            seen.step.step, countOf(countIn(slots), "embedding row"), formatRuns(slots), seen.of(sequence)),
        {.fix = "Set the mask to 1 for each of them, unless you hide them on purpose."}, "seen", "masked");
    observation.isWarning = true;
    return observation;
}

/// The beams or samples of one prompt lie next to one another, and start alike.
Outcome unlikeItsCopy(const Evidence& seen, const FedSequence& sequence) {
    const Request* asked = sequence.asked;
    if (asked == nullptr || asked->step != seen.step.step || asked->prompts.empty() || seen.step.embeddings.empty())
        return {};
    const int64_t copies = seen.step.rows / std::ssize(asked->prompts);
    const RequestAttachment* media = findMedia(asked->attachments);
    if (media == nullptr || copies < 2 || sequence.row % copies == 0 || seen.step.dropout) return {};
    const int64_t first = sequence.row - (sequence.row % copies);
    const float rounding = seen.model.dtype == "float32" ? 1e-3F : 0.05F;
    Runs slots;
    for (int64_t offset = 0; offset < sequence.fed; ++offset) {
        const FedEmbedding* own = seen.step.findEmbedding(sequence.row, sequence.begin + offset);
        const FedEmbedding* due = seen.step.findEmbedding(first, sequence.begin + offset);
        if (own != nullptr && due != nullptr && std::abs(own->norm - due->norm) > rounding * due->norm)
            extend(slots, sequence.past + offset);
    }
    if (slots.empty()) return {};
    return observe(sequence, slots[0].begin,
                   fmt::format("At step {}, rows {} and {} are copies of one prompt for beams or samples, but they get "
                               "different {} features in {}.",
                               seen.step.step, first, sequence.row, media->kind, describeSlots(slots)),
                   {fmt::format("{} {} was probably repeated along an axis that is not the batch axis.", media->name,
                                formatShape(media->shape)),
                    fmt::format("Repeat each {} as a whole.", media->kind)},
                   fmt::format("the features of row {}", first), "others");
}

Outcome judgeAttachmentDelivery(const Evidence& seen) {
    const std::array judges{neverInjected, bare, adapterLeftOut, fedAgain, misshapen, maskedOut, unlikeItsCopy};
    Outcome outcome = gravestOf(judges, [&](const auto judge) {
        return gravestAmong(seen, [&](const FedSequence& sequence) { return judge(seen, sequence); });
    });
    return foundError(outcome) ? outcome : graver(std::move(outcome), graver(unplaced(seen), leftOver(seen)));
}

}  // namespace

Rule attachmentDelivery() {
    return {.name = "attachment-delivery",
            .holdsWhen = "each image, audio clip or soft prompt is fed once, with the right position ids and mask",
            .view = RuleView::Requests,
            .check = judgeAttachmentDelivery,
            .isSafeWhenRedacted = true};
}

}  // namespace genscope::rules
