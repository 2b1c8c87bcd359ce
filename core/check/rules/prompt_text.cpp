#include <fmt/format.h>

#include "core/check/rule.h"
#include "core/compare/prompts.h"

namespace genscope::rules {
namespace {

Outcome losesMessage(const PromptText& prompt) {
    if (prompt.lost.empty()) return {};
    const LostMessage& message = prompt.lost[0];
    if (message.isQuoted) {
        return Observation{.facts = fmt::format("The chat template writes the {} message into the prompt as a Python "
                                                "list, with its brackets and quotes.",
                                                message.role),
                           .cause = "Its content is a list of parts, and the template expects a string.",
                           .fix = "Pass the content as a string."};
    }
    return Observation{
        .facts = fmt::format("The chat template leaves the {} message {} out of the prompt.{}", message.role,
                             inQuotes(message.text),
                             message.hasParts ? " That message's content is a list of parts, and not a string." : ""),
        .fix = message.hasParts ? "Pass the content as a string, or use a template that renders parts."
                                : "Use a template that renders it, unless this model is meant to ignore it.",
        .isWarning = !message.hasParts};
}

Outcome isCutOff(const PromptText& prompt) {
    if (prompt.cutOff.empty()) return {};
    return Observation{
        .facts = fmt::format(
            "The prompt lacks the end of its chat, {}, so the model continues a message and does not answer it.",
            inQuotes(prompt.cutOff)),
        .cause = "The tokenizer truncates it on the right.",
        .fix =
            "Raise max_length, or shorten the messages before the template is applied, unless the text is only scored.",
        .isWarning = true};
}

Outcome isGarbled(const PromptText& prompt) {
    if (prompt.garbled.empty()) return {};
    return Observation{
        .facts = fmt::format("The prompt's text holds {}, which is what {} becomes when its UTF-8 is read as Latin-1.",
                             inQuotes(prompt.garbled), inQuotes(prompt.repaired)),
        .fix = "Check how the text is decoded before it is tokenised, unless you ask about such text on purpose.",
        .isWarning = true};
}

Outcome readsOtherwise(const PromptText& prompt) {
    if (prompt.file.empty()) return {};
    Observation found{.facts = fmt::format("The prompt's ids are not those that tokenizer.json gives for its text. To "
                                           "that file they mean {}, and the text is {}.",
                                           inQuotes(prompt.readBack), inQuotes(prompt.text)),
                      .fix = "Load the file as it is, with PreTrainedTokenizerFast."};
    if (prompt.isOtherTokenizer) {
        return withCause({"The program's tokenizer has another vocabulary than the one beside the model's weights.",
                          "Load the tokenizer from the model's own checkpoint."},
                         std::move(found));
    }
    std::vector<std::string> changes;
    for (const auto& [stage, stored] : prompt.storedStages) {
        if (const auto own = prompt.ownStages.find(stage); own != prompt.ownStages.end() && own->second != stored)
            changes.push_back(fmt::format("its {} is {}, and the file's is {}", stage, own->second, stored));
    }
    if (!changes.empty())
        found.cause =
            fmt::format("The program's tokenizer was not built as the file says: {}.", fmt::join(changes, "; "));
    return found;
}

Outcome judgePromptText(const Heard& heard) {
    if (!heard.told.prompt) return {};
    const PromptText& prompt = *heard.told.prompt;
    Outcome outcome = gravestOf(std::array{losesMessage, readsOtherwise, isCutOff, isGarbled},
                                [&](const auto judge) { return judge(prompt); });
    if (outcome) outcome->places = prompt.places;
    return outcome;
}

}  // namespace

Rule promptText() {
    return {.name = "prompt-text",
            .holdsWhen = "a prompt's ids spell the text and the messages that it was made from",
            .view = RuleView::Requests,
            .witnesses = {kTokenizerFile, kChatTemplate},
            .checkTestimony = judgePromptText};
}

}  // namespace genscope::rules
