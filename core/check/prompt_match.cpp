#include "core/check/prompt_match.h"

#include <algorithm>

#include <fmt/format.h>

#include "core/base/strings.h"

namespace genscope {
namespace {

using Entries = std::span<const Entry>;

bool matches(const Entry& asked, const Entry& held) {
    if (asked.isPadding()) return true;
    return asked.id == kNoToken ? asked.digest == held.digest : asked.id == held.id || asked.id == held.standsFor;
}

/// How far a prompt and a sequence go together.
struct Match {
    int64_t index = 0;      // in the prompt
    int64_t slot = 0;       // in the sequence
    bool isCertain = true;  // the model has put nothing there that cannot be told from a token
};

Match follow(Entries asked, const History& held, int64_t slot, const ModelInfo& model) {
    Match match{0, slot};
    for (; match.index < std::ssize(asked) && held.knows(match.slot); ++match.slot) {
        const Entry& wanted = asked[match.index];
        const Entry& entry = held.at(match.slot);
        const bool isAdded = entry.id == kNoToken && entry.standsFor == kNoToken && wanted.id != kNoToken;
        if (!isAdded && !matches(wanted, entry)) {
            match.isCertain = match.isCertain && (wanted.id != kNoToken || entry.id == kNoToken);
            break;
        }
        // A model may put rows of its own among the tokens, or several in the place of one.
        match.index += !isAdded || findPlaceholder(model.tokens, wanted.id) != nullptr ? 1 : 0;
        match.isCertain = !isAdded;
    }
    return match;
}

/// One sequence at a step that feeds its prompt.
struct Prefill {
    const Evidence& seen;
    const FedSequence& sequence;
    Entries asked;
    Match match;

    Observation observe(std::string facts, Cause why, std::string expected, std::string found) const {
        const Mark mark{
            .row = sequence.row, .slot = match.slot, .expected = std::move(expected), .seen = std::move(found)};
        return withCause(std::move(why), {.facts = std::move(facts), .row = sequence.row, .marks = {mark}});
    }
};

/// Whether the rest of the cache shows again in the prompt, close to where they diverge.
bool rejoins(const Prefill& prefill) {
    constexpr int64_t kReach = 8;
    const auto& [seen, sequence, asked, match] = prefill;
    for (int64_t index = match.index; index < std::min(match.index + kReach, std::ssize(asked)); ++index) {
        for (int64_t slot = match.slot; slot < std::min(match.slot + kReach, sequence.past); ++slot) {
            const Match again = follow(asked.subspan(index), *sequence.held, slot, seen.model);
            const int64_t length = std::min(again.slot, sequence.past) - slot;
            if (length >= 3 || (again.slot >= sequence.past && index - match.index == slot - match.slot)) return true;
        }
    }
    return false;
}

Observation divergesInCache(const Prefill& prefill) {
    const auto& [seen, sequence, asked, match] = prefill;
    const Entry& held = sequence.held->at(match.slot);
    const std::string wanted = seen.quoter.quote(asked[match.index]);
    const bool areRows = held.isRow() && asked[match.index].isRow();
    const std::string found = held.isPadding() ? "padding" : areRows ? "another" : seen.quoter.quote(held);
    const std::string crop = fmt::format("Crop the cache to the shared prefix of {}", countOf(match.slot, "position"));
    const Cause why =
        held.isPadding()
            ? Cause{"The batch was padded again, differently.", "Keep each row's padding where the cache has it."}
        : rejoins(prefill) ? Cause{"The history was changed or re-tokenized after it was cached.", crop + "."}
        : match.slot <= 1
            ? Cause{"The cache holds an earlier request.",
                    "Pass the whole conversation with it, or reset it for an unrelated prompt."}
            : Cause{"An earlier request extended the cache in place.", crop + ", or give each request a deep copy."};
    Observation observation = prefill.observe(
        fmt::format(
            "At step {}, the prompt{} does not start with what the KV cache holds. They diverge at position {}, where "
            "the prompt has {} and the cache has {} from step {}. The model still uses the cache for the first {}.",
            seen.step.step, seen.of(sequence), match.slot, wanted, found, held.step,
            countOf(sequence.past, "position")),
        why, wanted, found);
    observation.isWarning = areRows;
    if (areRows) observation.fix += " If the two rows differ only by rounding, ignore this warning.";
    return observation;
}

Observation allCached(const Prefill& prefill) {
    const auto& [seen, sequence, asked, match] = prefill;
    const int64_t more = sequence.past - match.slot;
    return prefill.observe(
        fmt::format("At step {}, the KV cache already holds the whole prompt{}{}, so the step feeds tokens twice.",
                    seen.step.step, seen.of(sequence),
                    more > 0 ? fmt::format(" and {} after it", countOf(more, "position")) : ""),
        {.fix = fmt::format("Crop the cache to {}, because generation needs at least one uncached token.",
                            countOf(match.slot - 1, "position"))},
        "the end of the prompt", "a token that is fed again");
}

/// The cache is right, and the step feeds another stretch of the prompt than the one after it.
Outcome divergesInFed(const Prefill& prefill) {
    const auto& [seen, sequence, asked, match] = prefill;
    const int64_t start = std::ssize(asked) - sequence.fed;
    const int64_t due = match.index - (match.slot - sequence.past);
    const auto isFed = [](const Entry& wanted, const Entry& held) { return matches(wanted, held); };
    if (start < 0 || start == due ||
        !std::ranges::equal(asked.subspan(start), Entries(sequence.held->entries).last(sequence.fed), isFed))
        return {};
    Cause why{.fix = "Slice the prompt at the cache length."};
    if (start > due && sequence.past > 0) {
        why.fix = "Feed every token that is not yet cached. A step with a cache is not always a decode step.";
    } else if (start > due && seen.step.past == start) {
        why = {"The cache still reports that length but holds no keys, so a reset probably only zeroed them.",
               "Create a new cache."};
    } else if (start > due) {
        why = {"A cache that exists but is empty is probably mistaken for a filled one.",
               "Slice the prompt by the cache length, not by whether there is a cache."};
    }
    return prefill.observe(
        fmt::format("Step {} fed only the last {} of the prompt{}, and the KV cache holds the first {}, so {} {}.",
                    seen.step.step, countOf(sequence.fed, "token"), seen.of(sequence), due,
                    countOf(std::abs(start - due), "token"),
                    start > due ? "never reached the model" : "reached the model twice"),
        why, fmt::format("position {} of the prompt", due), fmt::format("its position {}", start));
}

/// The placeholders are the same for every image, so only the pixels tell a cache's image from a request's.
Outcome holdsOtherMedia(const Prefill& prefill) {
    const auto& [seen, sequence, asked, match] = prefill;
    const RequestAttachment* media = findMedia(sequence.asked->attachments);
    const Entry* first = nullptr;
    for (const Entry& entry : sequence.held->entries) {
        if (!entry.isRow() || entry.standsFor == kNoToken) continue;
        first = first != nullptr ? first : &entry;
        if (entry.step == seen.step.step || entry.media != first->media) return {};
    }
    const auto isPlaceholder = [&](const Entry& entry) { return findPlaceholder(seen.model.tokens, entry.id); };
    if (media == nullptr || first == nullptr || first->media == Digest{} || media->digest == first->media ||
        sequence.asked->prompts.size() > 1 ||
        std::ranges::any_of(asked.subspan(match.index - (match.slot - sequence.past)), isPlaceholder))
        return {};
    const int64_t slot = sequence.held->first + (first - sequence.held->entries.data());
    return Prefill{seen, sequence, asked, {match.index, slot}}.observe(
        fmt::format("At step {}, the KV cache holds a different {} from the one in the request's {}. From position {} "
                    "on, it holds the one that step {} was given.",
                    seen.step.step, media->kind, media->name, slot, first->step),
        {fmt::format("Both use the same placeholder tokens, so the new {} is never fed.", media->kind),
         fmt::format("Crop the cache to {}, or start a new cache.", countOf(slot, "position"))},
        "this request's " + media->kind, "an earlier one");
}

/// The row of the step before whose history the loop gives this one.
std::optional<int64_t> dueParent(const FedSequence& sequence, std::span<const int64_t> before) {
    const auto& rows = sequence.lastStep->rowRecords;
    const auto found = std::ranges::find_if(rows, [&](const RowRecord& row) {
        const size_t count = std::min(row.recent.size(), before.size());
        return count > 0 && std::ranges::equal(std::span(row.recent).last(count), before.last(count));
    });
    return found == rows.end() ? std::nullopt : std::optional(found - rows.begin());
}

/// Whether the step goes on with a prompt that an earlier one began.
bool isChunkOf(const Prompt& prompt, const FedSequence& sequence) {
    return sequence.goesOn() && sequence.before->request == sequence.request &&
           sequence.past < prompt.past + std::ssize(prompt.ids) && sequence.at(0).origin != Origin::Generated;
}

}  // namespace

const Prompt* promptOf(const Evidence& seen, const FedSequence& sequence) {
    const Request* request = sequence.asked;
    if (request == nullptr || request->prompts.empty()) return nullptr;
    // The branches of a tree of drafts share a row and a request, and none of them is the prompt.
    for (const int64_t index : {sequence.index - 1, sequence.index + 1}) {
        if (!Range{0, std::ssize(seen.sequences())}.contains(index)) continue;
        const FedSequence& neighbour = seen.sequences()[index];
        if (neighbour.row == sequence.row && neighbour.request == sequence.request) return nullptr;
    }
    // Each row is repeated for its beams or samples.
    const int64_t count = std::ssize(request->prompts);
    return seen.step.rows % count == 0 ? &request->prompts[sequence.row / (seen.step.rows / count)] : nullptr;
}

const RequestAttachment* findAdapter(const Evidence& seen, const FedSequence& sequence, std::string_view kind) {
    const auto& attachments = sequence.asked != nullptr ? sequence.asked->attachments : seen.step.attachments;
    const auto found = std::ranges::find(attachments, kind, &RequestAttachment::kind);
    return found == attachments.end() || found->shape.empty() ? nullptr : &*found;
}

int64_t prefixLength(const Evidence& seen, const FedSequence& sequence) {
    const RequestAttachment* prefix = findAdapter(seen, sequence, "prefix");
    return prefix == nullptr ? 0 : prefix->shape[0];
}

bool feedsNextChunk(const Evidence& seen, const FedSequence& sequence) {
    const Prompt* prompt = promptOf(seen, sequence);
    if (prompt == nullptr || !isChunkOf(*prompt, sequence)) return false;
    const Match match =
        follow(entriesOf(*prompt), *sequence.held, prompt->past + prefixLength(seen, sequence), seen.model);
    return match.slot == endOf(sequence) || match.index == std::ssize(prompt->ids);
}

Outcome againstPrompt(const Evidence& seen, const FedSequence& sequence) {
    const Prompt* prompt = promptOf(seen, sequence);
    if (prompt == nullptr || prompt->ids.empty() || seen.step.ids.shape.size() != 2) return {};
    if (sequence.asked->step != seen.step.step && !isChunkOf(*prompt, sequence)) return {};
    const std::vector<Entry> asked = entriesOf(*prompt);
    const History& held = *sequence.held;
    const int64_t start = prompt->past + prefixLength(seen, sequence);
    // A caller may also give only what follows the cache, if all of that is fed.
    if (prompt->past == 0 && follow(asked, held, sequence.past, seen.model).index == std::ssize(asked)) return {};
    if (!held.knows(start)) return {};
    const Prefill prefill{seen, sequence, asked, follow(asked, held, start, seen.model)};
    const auto [index, slot, isCertain] = prefill.match;
    if (!isCertain && index < std::ssize(asked) && slot < sequence.past)
        return unchecked("the KV cache holds embedding rows that cannot be matched with the prompt");
    if (index == std::ssize(asked)) return slot <= sequence.past ? allCached(prefill) : holdsOtherMedia(prefill);
    if (slot < sequence.past) return divergesInCache(prefill);
    const bool mayGoOn = slot == endOf(sequence) && seen.step.chosenFor(sequence) == kNoToken;
    return isCertain && !mayGoOn ? divergesInFed(prefill) : Outcome();
}

Outcome againstLoop(const Evidence& seen, const FedSequence& sequence) {
    const StepRecord& step = seen.step;
    if (step.rowRecords.empty() || sequence.guessed || sequence.lastStep == nullptr || sequence.fed != step.fed)
        return {};
    const std::span<const int64_t> recent = step.rowRecords[sequence.row].recent;
    const History& held = *sequence.held;
    for (int64_t age = 1; age <= std::ssize(recent) && held.knows(endOf(sequence) - age); ++age) {
        const int64_t slot = endOf(sequence) - age;
        const Entry& entry = held.at(slot);
        const int64_t due = recent[recent.size() - age];
        if (entry.id == kNoToken || entry.isPadding()) return {};
        if (entry.id == due) continue;
        if (slot >= sequence.past) return {};
        const char* store = hasLayerTaking(seen.model, kRecurrent) ? "recurrent state" : "KV cache";
        const auto parent =
            step.rows > 1 ? dueParent(sequence, recent.first(recent.size() - sequence.fed)) : std::nullopt;
        const std::string wanted = seen.quoter.quote(due);
        const std::string found = seen.quoter.quote(entry);
        std::string facts = fmt::format(
            "At step {}, the {}{} holds a different history from the loop's. It has {} at position {}, but the loop "
            "has {}.",
            step.step, store, seen.of(sequence), found, slot, wanted);
        Cause why{.fix = "Crop it to the tokens that the loop has accepted."};
        if (parent) {
            facts += fmt::format(" It continues the beam in row {}, expected row {}.", sequence.before->row, *parent);
            why = {fmt::format("The beams were reordered, but their {} was not.", store), "Reorder it in every layer."};
        } else if (step.rows == 1) {
            why.cause = fmt::format("The {} was probably not cut back after a rejected draft.", store);
        }
        const Mark mark{.row = sequence.row, .slot = slot, .expected = wanted, .seen = found};
        return withCause(why, {.facts = facts, .row = sequence.row, .marks = {mark}});
    }
    return {};
}

}  // namespace genscope
