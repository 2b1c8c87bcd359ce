#include <fmt/format.h>

#include "core/check/rule.h"
#include "core/compare/prompts.h"

namespace genscope::rules {
namespace {

/// The recorder has made each of these mistakes on purpose, and found its result in what the program printed.
Cause causeOf(const PrintedReply& reply) {
    constexpr const char* kTogether = "Decode all the tokens so far, and print only what is new.";
    const auto isBroken = [](const std::string& text) { return text.find("\uFFFD") != std::string::npos; };
    if (reply.mistake == "cut") {
        return {
            "The beginning of the reply is cut off with the prompt, by the prompt's length in characters. The "
            "decoded prompt is shorter than that, as it is without its special tokens.",
            "Cut the prompt off by its number of tokens, before decoding."};
    }
    if (reply.mistake == "tidied") {
        return {
            "The stream prints from the length of its earlier text, but clean_up_tokenization_spaces takes back a "
            "space that was already printed, so the character after it is dropped.",
            "Hold a trailing space back, or decode with clean_up_tokenization_spaces=False."};
    }
    if (reply.mistake == "spelled")
        return {"The tokens' own spellings are joined, with their markers.", "Use the tokenizer's decode."};
    if (isBroken(reply.printed) && !isBroken(reply.text)) {
        return {"A character whose bytes lie in several tokens is decoded while it is still incomplete.",
                "Decode the tokens together, and hold text back while it ends in U+FFFD."};
    }
    if (reply.mistake == "spaced")
        return {"Each token is decoded alone and the pieces are joined with spaces, which splits words.", kTogether};
    if (reply.mistake == "alone")
        return {"Each token is decoded alone, which loses the spaces between them.", kTogether};
    return {"Text is printed before the next token has changed how it decodes.", "Hold its end back by a token."};
}

Outcome judgeReplyText(const Heard& heard) {
    const auto& reply = heard.told.reply;
    if (!reply) return {};
    const Cause why = causeOf(*reply);
    return withCause({why.cause, why.fix + " If you print it so on purpose, ignore this warning."},
                     {.facts = fmt::format("The generated tokens spell {}, but the program prints {}.",
                                           inQuotes(reply->text), inQuotes(reply->printed)),
                      .isWarning = true});
}

}  // namespace

Rule replyText() {
    return {.name = "reply-text",
            .holdsWhen = "a reply that is printed reads as its tokens spell it",
            .view = RuleView::Requests,
            .witnesses = {kPrintedText},
            .checkTestimony = judgeReplyText};
}

}  // namespace genscope::rules
