#include <algorithm>
#include <array>

#include <fmt/format.h>

#include "core/base/strings.h"
#include "core/check/prompt_match.h"
#include "core/check/visibility.h"

namespace genscope::rules {
namespace {

/// The slots of a sequence that one step fed as its prompt, or as a part of it.
struct Stretch {
    const Evidence& seen;
    const FedSequence& sequence;
    int64_t step;
    Range slots;
    bool isAnswered;  // a token is known to have been generated after it

    const Entry& at(int64_t slot) const { return sequence.held->at(slot); }
    bool isGiven(int64_t slot) const { return at(slot).isContent() && at(slot).origin != Origin::Generated; }
    /// The tokens like the one in `slot`, from there on.
    Range runAt(int64_t slot) const {
        Range run{slot, slot + 1};
        while (run.end < slots.end && isGiven(run.end) && at(run.end).id == at(slot).id) ++run.end;
        return run;
    }
    bool opens(int64_t slot) const { return !sequence.held->realBefore(slot); }
    Observation observe(int64_t slot, const std::string& text, const Cause& why, const char* expected,
                        const char* found, bool isSure) const {
        return {.facts = fmt::format("At step {}, {}.", step, text),
                .cause = why.cause,
                .fix = why.fix + (isSure ? "" : " If you do this on purpose, ignore this warning."),
                .row = sequence.row,
                .marks = {{.row = sequence.row, .slot = slot, .expected = expected, .seen = found}},
                .since = step,
                .isWarning = !isSure};
    }
};

bool isSeenNow(const Stretch& prompt, Range run) {
    const FedSequence& sequence = prompt.sequence;
    const std::vector<LayerMask> masks = attentionMasks(prompt.seen.step, prompt.seen.model);
    const int64_t query = std::clamp(run.end, sequence.past, endOf(sequence) - 1) - sequence.past + sequence.begin;
    return masks.empty() || std::ranges::any_of(masks, [&](const LayerMask& taken) {
               return holds(slotsSeen(*taken.mask, sequence.row, query), run.end - 1);
           });
}

/// For a model that names none: the token that fills the start of some rows, up to the one that starts another, and
/// that is nowhere else.
std::optional<int64_t> inferredPad(const Stretch& prompt) {
    const StepRecord& step = prompt.seen.step;
    if (prompt.seen.model.tokens.pad || prompt.slots.begin > 0 || std::ssize(step.sequences) != step.rows)
        return std::nullopt;
    const int64_t end = prompt.runAt(0).end;
    const auto starts = [&](const FedSequence& other) {
        return other.held->knows(0) && other.held->at(0).id == prompt.at(end).id;
    };
    const auto holdsItLater = [&](const FedSequence& other) {
        return !std::ranges::is_partitioned(other.fedEntries(),
                                            [&](const Entry& each) { return each.id == prompt.at(0).id; });
    };
    return end > 2 && end < prompt.slots.end && std::ranges::any_of(prompt.seen.sequences(), starts) &&
                   std::ranges::none_of(prompt.seen.sequences(), holdsItLater)
               ? std::optional(prompt.at(0).id)
               : std::nullopt;
}

/// One id may be BOS, EOS and pad at once, and any id may turn up in a random prompt, so one alone seldom tells.
Outcome unmaskedPadding(const Stretch& prompt) {
    const ModelInfo& model = prompt.seen.model;
    const bool isBatch = prompt.seen.step.rows > 1;
    const std::optional<int64_t> inferred = inferredPad(prompt);
    for (int64_t slot = prompt.slots.begin; slot < prompt.slots.end; slot = prompt.runAt(slot).end) {
        const int64_t id = prompt.at(slot).id;
        const bool isKnown = id == model.tokens.pad || isEos(model, id);
        if (!prompt.isGiven(slot) || id == kNoToken || (!isKnown && (slot > 0 || id != inferred))) continue;
        const Range run = prompt.runAt(slot);
        const bool isOnlyPad = !isEos(model, id) && id != model.tokens.bos;
        const bool trails = run.end == prompt.slots.end;
        const bool opens = prompt.opens(slot);
        const bool leadsBos = opens && !trails && id != model.tokens.bos && prompt.at(run.end).id == model.tokens.bos;
        const int64_t fewest = leadsBos ? 1 : isBatch && (opens || trails) ? 2 : 3;
        if (run.size() < fewest || (trails && (opens || !prompt.isAnswered)) || !isSeenNow(prompt, run)) continue;
        const std::string what = fmt::format("{} in slots {}{}", countOf(run.size(), "pad token"),
                                             formatRuns(Runs{run}), prompt.seen.of(prompt.sequence));
        const bool isSure = isKnown && isBatch && (isOnlyPad || run.size() > 2) && (opens || trails);
        return prompt.observe(
            slot,
            trails ? "the prompt ends with " + what + " that no mask hides, so generation continues from padding"
                   : "the prompt's real tokens attend to " + what + ", because no mask hides the padding",
            {.fix = trails ? "Set the tokenizer to pad on the left, and pass its attention mask."
                           : "Pass the tokenizer's attention mask along with the ids, at every step."},
            "masked", "padding that is seen", isSure);
    }
    return {};
}

/// A mask made as `ids != pad` also hides the EOS of an earlier turn, where they are one token.
Outcome hiddenEos(const Stretch& prompt) {
    const History& held = *prompt.sequence.held;
    for (const Range run : intersect(held.padding, Runs{prompt.slots})) {
        const bool isInside = run.size() == 1 && run.begin > prompt.slots.begin && run.end < prompt.slots.end;
        if (!isInside || !isEos(prompt.seen.model, held.at(run.begin).id)) continue;
        // In a batch, a later turn may well be padded by one.
        const auto hides = [&](const std::string& row) { return row[run.begin - prompt.slots.begin] == '_'; };
        if (prompt.step != prompt.seen.step.step || !std::ranges::all_of(prompt.seen.step.origins, hides)) continue;
        return prompt.observe(
            run.begin,
            fmt::format(
                "the attention mask hides the EOS in slot {}{} as if it were padding, in the middle of the prompt",
                run.begin, prompt.seen.of(prompt.sequence)),
            {"The mask was probably built by comparing the ids with a pad token that is also the EOS.",
             "Use the tokenizer's attention mask."},
            "seen", "masked", false);
    }
    return {};
}

Outcome secondBos(const Stretch& prompt) {
    const ModelInfo& model = prompt.seen.model;
    const History& held = *prompt.sequence.held;
    const auto first = std::ranges::find_if(held.entries, [](const Entry& e) { return e.isContent() && !e.isRow(); });
    if (held.first > 0 || first == held.entries.end() || first->id != model.tokens.bos) return {};
    const int64_t start = first - held.entries.begin();
    const bool isShared = isEos(model, first->id);
    const std::string of = prompt.seen.of(prompt.sequence);
    if (const Range run = prompt.runAt(start); start >= prompt.slots.begin && run.size() > 1) {
        if (run.size() > 3 || run.end == prompt.slots.end) return {};  // a dummy input
        return prompt.observe(
            start + 1,
            fmt::format("the prompt{} starts with {} BOS tokens, but the model was trained with 1", of, run.size()),
            {"Text that already has a BOS, such as a chat template's, was probably tokenized with a second one added.",
             "Pass add_special_tokens=False for such text."},
            "one BOS", "a second", !isShared);
    }
    const auto& chat = model.tokens.chat;
    const bool opensTurns =
        chat && !chat->generationPrompt.empty() &&
        (chat->afterUser + chat->generationPrompt).find(prompt.seen.quoter.piece(first->id)) != std::string::npos;
    for (int64_t slot = std::max(start + 1, prompt.slots.begin); slot < prompt.slots.end && !isShared && !opensTurns;
         ++slot) {
        if (!prompt.isGiven(slot) || prompt.at(slot).id != first->id) continue;
        // A line break may follow the EOS.
        const auto before = std::span(held.entries).first(slot).last(std::min<int64_t>(slot, 2));
        if (std::ranges::any_of(before,
                                [&](const Entry& entry) { return isEos(model, entry.id) || entry.isPadding(); }))
            continue;
        // Without a tokenizer the ids may be random, and only the start of a step is a place that tells.
        if (slot > prompt.slots.begin && !model.tokens.eos) continue;
        const Cause why = slot == prompt.slots.begin
                              ? Cause{"A new prompt was fed to a KV cache that still holds the previous one.",
                                      "Reset the cache, or pass add_special_tokens=False to continue the same text."}
                              : Cause{"The parts of the prompt were probably tokenized separately.",
                                      "Pass add_special_tokens=False for all but the first part."};
        return prompt.observe(
            slot, fmt::format("the sequence{} gets a second BOS in slot {}, with no EOS before it", of, slot), why,
            "one BOS", "a second", false);
    }
    return {};
}

Outcome againstTemplate(const Stretch& prompt) {
    const SpecialTokens& tokens = prompt.seen.model.tokens;
    if (!tokens.chat) return {};
    const ChatForm& chat = *tokens.chat;
    const std::string of = prompt.seen.of(prompt.sequence);
    std::string text;
    std::string plain;  // with a break for each special token
    for (int64_t slot = prompt.slots.begin; slot < prompt.slots.end; ++slot) {
        if (!prompt.isGiven(slot)) continue;
        const std::string piece = prompt.seen.quoter.piece(prompt.at(slot).id);
        const bool isSpecial = piece.empty() || std::ranges::count(chat.specials, piece) > 0;
        text += piece;
        plain += isSpecial ? std::string(1, '\0') : piece;
        for (const std::string& special : chat.specials) {
            const size_t reach = std::min(plain.size(), special.size() + piece.size());
            if (special.empty() || plain.find(special, plain.size() - reach) == std::string::npos) continue;
            return prompt.observe(
                slot,
                fmt::format("the chat template's special token {} is split into ordinary pieces that end at slot {}{}, "
                            "so the model does not see it as one token",
                            printable(special), slot, of),
                {.fix = "Use this model's own tokenizer as it was saved, without split_special_tokens."}, "one token",
                "pieces", false);
        }
    }
    const auto bare = [](std::string words) {
        std::erase_if(words, [](char letter) { return letter == ' ' || letter == '\n'; });
        return words;
    };
    const std::string closing = bare(chat.afterUser);
    if (closing.empty() || bare(text).find(closing) == std::string::npos) return {};
    if (prompt.isAnswered && !bare(chat.generationPrompt).empty() && bare(text).ends_with(closing)) {
        return prompt.observe(
            prompt.slots.end - 1,
            fmt::format("the prompt{} ends with a closed turn and lacks the chat template's generation prompt, so "
                        "nothing tells the model that the assistant speaks next",
                        of),
            {.fix = "Pass add_generation_prompt=True."}, "an open turn", "a closed one", false);
    }
    const auto isBos = [&](const Entry& entry) { return entry.id == tokens.bos || entry.isRow(); };
    const History& held = *prompt.sequence.held;
    if (!chat.startsWithBos || held.first > 0 || std::ranges::any_of(held.entries, isBos)) return {};
    return prompt.observe(
        0, fmt::format("the chat{} has no BOS, but the model's chat template starts with one", of),
        {.fix = "Keep the BOS in front, also when you truncate on the left or build the prompt by hand."}, "a BOS",
        "none", false);
}

/// A prompt of bare ids may be a benchmark's, so this needs the tokenizer to have been told to leave it out.
Outcome noBos(const Stretch& prompt) {
    const SpecialTokens& tokens = prompt.seen.model.tokens;
    const Request* request = prompt.sequence.asked;
    const History& held = *prompt.sequence.held;
    if (!tokens.addsBos || (tokens.chat && !tokens.chat->startsWithBos) || held.first > 0 || request == nullptr ||
        request->step != prompt.step || !decodingOf(*request).omitsSpecialTokens ||
        std::ranges::any_of(held.entries, [&](const Entry& entry) { return entry.id == tokens.bos || entry.isRow(); }))
        return {};
    return prompt.observe(
        0,
        fmt::format("the prompt{} has no BOS, but this model's tokenizer normally starts every text with one",
                    prompt.seen.of(prompt.sequence)),
        {"The prompt was tokenized with add_special_tokens=False.", "Leave that option on for text that has no BOS."},
        "a BOS", "none", false);
}

/// A hand-written loop shows that it generates only by what it feeds next.
std::optional<Stretch> stretchOf(const Evidence& seen, const FedSequence& sequence) {
    const Request* asked = sequence.asked;
    // Drafts are fed like a prompt, and come back to the assistant as one.
    if (asked != nullptr && asked->draftsFor) return std::nullopt;
    if (sequence.fed > 1) {
        const Prompt* prompt = asked != nullptr && hasDrafts(*asked) ? promptOf(seen, sequence) : nullptr;
        const int64_t end = prompt == nullptr
                                ? endOf(sequence)
                                : std::clamp(prompt->past + std::ssize(prompt->ids), sequence.past, endOf(sequence));
        if (end == sequence.past) return std::nullopt;
        return Stretch{seen, sequence, seen.step.step, {sequence.past, end}, seen.step.chosenFor(sequence) != kNoToken};
    }
    if (!sequence.goesOn() || sequence.before->fed == 1 || sequence.lastStep->choseAny() ||
        sequence.at(0).origin != Origin::Generated || !sequence.held->knows(sequence.before->past))
        return std::nullopt;
    return Stretch{seen, sequence, sequence.lastStep->step, {sequence.before->past, sequence.past}, true};
}

Outcome judgePromptForm(const Evidence& seen) {
    // An encoder-decoder's start token may be any of them.
    if (seen.model.hasEncoder || seen.step.ids.shape.size() != 2) return {};
    return gravestAmong(seen, [&](const FedSequence& sequence) -> Outcome {
        const auto prompt = stretchOf(seen, sequence);
        if (!prompt) return {};
        return gravestOf(std::array{unmaskedPadding, secondBos, hiddenEos, againstTemplate, noBos},
                         [&](const auto judge) { return judge(*prompt); });
    });
}

}  // namespace

Rule promptForm() {
    return {.name = "prompt-form",
            .holdsWhen = "a prompt has one BOS, no unmasked padding, and intact chat template tokens",
            .view = RuleView::Requests,
            .causes = {"input-continuity", "mask-padding"},
            .check = judgePromptForm};
}

}  // namespace genscope::rules
