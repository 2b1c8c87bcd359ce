#include "core/engine/text/added_tokens.h"

#include "core/base/strings.h"
#include "core/engine/text/pattern.h"

namespace genscope::text {
namespace {

std::string_view characterAfter(std::string_view text, int64_t at) {
    return at == std::ssize(text) ? "" : text.substr(at, utf8Length(text.substr(at)));
}

std::string_view characterBefore(std::string_view text, int64_t at) {
    int64_t begin = at > 0 ? at - 1 : 0;
    while (begin > 0 && (static_cast<unsigned char>(text[begin]) & 0xC0) == 0x80) --begin;
    return slice(text, {begin, at});
}

bool isSpace(std::string_view character) {
    static const auto kSpace = Pattern::regex(R"(\s)");
    return !kSpace.findAll(character).empty();
}

bool isWordCharacter(std::string_view character) {
    static const auto kWord = Pattern::regex(R"([\p{Alphabetic}\p{M}\p{Nd}\p{Pc}\p{Join_Control}])");
    return !kWord.findAll(character).empty();
}

}  // namespace

void AddedTokens::add(AddedToken token) {
    if (!token.content.empty()) byFirstByte_[static_cast<unsigned char>(token.content[0])].push_back(std::move(token));
}

const AddedToken* AddedTokens::longestAt(std::string_view text) const {
    const AddedToken* longest = nullptr;
    for (const AddedToken& token : byFirstByte_[static_cast<unsigned char>(text[0])]) {
        const bool longer = longest == nullptr || token.content.size() > longest->content.size();
        if (longer && text.starts_with(token.content)) longest = &token;
    }
    return longest;
}

std::vector<AddedTokens::Part> AddedTokens::split(std::string_view text) const {
    std::vector<Part> parts;
    int64_t done = 0;
    for (int64_t at = 0; at < std::ssize(text);) {
        const AddedToken* token = longestAt(text.substr(at));
        Range match{at, at + (token != nullptr ? std::ssize(token->content) : 1)};
        at = match.end;
        if (token == nullptr || token->staysText) continue;
        if (token->wholeWordOnly &&
            (isWordCharacter(characterBefore(text, match.begin)) || isWordCharacter(characterAfter(text, match.end)))) {
            continue;
        }
        while (token->takesSpaceBefore && match.begin > done && isSpace(characterBefore(text, match.begin))) {
            match.begin -= std::ssize(characterBefore(text, match.begin));
        }
        while (token->takesSpaceAfter && isSpace(characterAfter(text, match.end))) {
            match.end += std::ssize(characterAfter(text, match.end));
        }
        if (match.begin > done) parts.push_back({{done, match.begin}, std::nullopt});
        parts.push_back({match, token->id});
        done = match.end;
    }
    if (done < std::ssize(text)) parts.push_back({{done, std::ssize(text)}, std::nullopt});
    return parts;
}

}  // namespace genscope::text
