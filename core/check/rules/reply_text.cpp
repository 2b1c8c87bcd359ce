// A program may print a reply in any form on purpose, so only the marks of wrong decoding count.

#include <algorithm>
#include <cctype>
#include <regex>

#include <fmt/format.h>

#include "core/base/strings.h"
#include "core/check/rule.h"
#include "core/compare/prompts.h"

namespace genscope::rules {
namespace {

constexpr std::string_view kReplacement = "\uFFFD";

std::string asciiOf(std::string text) {
    std::erase_if(text, [](unsigned char byte) { return byte > '~' || std::isspace(byte) != 0; });
    return text;
}

/// The program has printed most of the text, and nothing else.
bool isMostOf(std::string_view text, std::string_view printed) {
    return text.find(printed) != std::string_view::npos && 4 * printed.size() >= 3 * text.size();
}

std::optional<Cause> causeOfCut(const PrintedReply& reply) {
    constexpr int64_t kMostCut = 24;  // beyond that, a program may show only the end of a long text
    const size_t at = reply.text.find(reply.printed.substr(0, reply.printed.find_last_not_of(' ') + 1));
    if (!reply.startsLine || at == std::string::npos || at == 0) return std::nullopt;
    const auto isLetter = [&](size_t place) {
        return std::isalnum(static_cast<unsigned char>(reply.text[place])) != 0;
    };
    const int64_t cut = static_cast<int64_t>(at);
    const bool isOfSpecials = reply.specials > 0 && std::abs(cut - reply.specials) <= 1;
    const bool isInWord = isLetter(at - 1) && isLetter(at);
    if (isOfSpecials && (isInWord || reply.specials > 2)) {
        return Cause{
            fmt::format("The beginning of the reply is cut off with the prompt, by the prompt's length in characters. "
                        "Decoding has dropped the prompt's special tokens, which make up {} of those.",
                        reply.specials),
            "Cut the prompt off by its number of tokens, before decoding."};
    }
    if (!isInWord || cut > kMostCut) return std::nullopt;
    return Cause{
        fmt::format("The first {} of the reply are cut off, in the middle of a word.", countOf(cut, "character")),
        "Cut the prompt off by its number of tokens, before decoding."};
}

std::optional<Cause> causeOf(const PrintedReply& reply) {
    static const std::regex kMarkers("\u0120|\u2581");
    const auto& [text, printed, startsLine, specials] = reply;
    if (printed.find(kReplacement) != std::string::npos && text.find(kReplacement) == std::string::npos &&
        isMostOf(asciiOf(text), asciiOf(printed))) {
        return Cause{"A character whose bytes lie in several tokens is decoded while it is still incomplete.",
                     "Hold text back while it ends in U+FFFD, and decode the tokens together."};
    }
    if (std::regex_search(printed, kMarkers) && !std::regex_search(text, kMarkers) &&
        isMostOf(asciiOf(text), asciiOf(printed)))
        return Cause{"The tokens' own spellings are joined, with their markers for spaces.",
                     "Use the tokenizer's decode."};
    if (std::ranges::count(text, ' ') > 3 && std::ranges::count(printed, ' ') == 0 &&
        isMostOf(withoutSpaces(text), printed)) {
        return Cause{"Its spaces are lost, as they are when each token is decoded alone or stripped.",
                     "Decode all the tokens so far, and print only what is new."};
    }
    return causeOfCut(reply);
}

Outcome judgeReplyText(const Heard& heard) {
    const std::optional<Cause> why = heard.told.reply ? causeOf(*heard.told.reply) : std::nullopt;
    if (!why) return {};
    return withCause({why->cause, why->fix + " If you print it so on purpose, ignore this warning."},
                     {.facts = fmt::format("The generated tokens spell {}, but the program prints {}.",
                                           inQuotes(heard.told.reply->text), inQuotes(heard.told.reply->printed)),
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
