#include "core/engine/text/pattern.h"

#include <array>

#include <nlohmann/json.hpp>
#include <pcre2.h>

#include "core/base/strings.h"

namespace genscope::text {
namespace {

std::string describeError(int code) {
    std::array<PCRE2_UCHAR, 256> message{};
    pcre2_get_error_message(code, message.data(), message.size());
    return reinterpret_cast<const char*>(message.data());
}

/// The tokenizers library uses Oniguruma, whose \s is exactly White_Space. PCRE2's also takes U+180E.
std::string withUnicodeSpaces(std::string_view expression) {
    std::string result;
    for (size_t at = 0; at < expression.size(); ++at) {
        const std::string_view unit = expression.substr(at, expression[at] == '\\' ? 2 : 1);
        result += unit == "\\s" ? "\\p{White_Space}" : unit == "\\S" ? "\\P{White_Space}" : unit;
        at += unit.size() - 1;
    }
    return result;
}

}  // namespace

Pattern Pattern::regex(std::string_view expression) {
    // \C could end a match inside a character, and the text is not checked again.
    constexpr std::uint32_t kOptions = PCRE2_UTF | PCRE2_UCP | PCRE2_MULTILINE | PCRE2_NEVER_BACKSLASH_C;
    const std::string source = withUnicodeSpaces(expression);
    int error = 0;
    PCRE2_SIZE offset = 0;
    pcre2_code* code =
        pcre2_compile(reinterpret_cast<PCRE2_SPTR>(source.data()), source.size(), kOptions, &error, &offset, nullptr);
    if (code == nullptr) {
        throw std::runtime_error("the pattern " + std::string(expression) + " is invalid: " + describeError(error));
    }
    pcre2_jit_compile(code, PCRE2_JIT_COMPLETE);
    Pattern pattern;
    pattern.code_ = std::shared_ptr<pcre2_code>(code, pcre2_code_free);
    return pattern;
}

Pattern Pattern::literal(std::string text) {
    Pattern pattern;
    pattern.literal_ = std::move(text);
    return pattern;
}

Pattern Pattern::fromSpec(const Json& spec) {
    return spec.contains("Regex") ? regex(spec["Regex"].get<std::string>()) : literal(spec.at("String"));
}

std::vector<Range> Pattern::findLiteral(std::string_view text) const {
    std::vector<Range> matches;
    if (literal_.empty()) return matches;
    for (size_t at = text.find(literal_); at != std::string_view::npos;
         at = text.find(literal_, at + literal_.size())) {
        matches.push_back({static_cast<int64_t>(at), static_cast<int64_t>(at + literal_.size())});
    }
    return matches;
}

std::vector<Range> Pattern::findAll(std::string_view text) const {
    if (!code_) return findLiteral(text);
    const auto* code = static_cast<const pcre2_code*>(code_.get());
    const std::unique_ptr<pcre2_match_data, decltype(&pcre2_match_data_free)> data(
        pcre2_match_data_create_from_pattern(code, nullptr), pcre2_match_data_free);
    const auto matchFrom = [&](size_t start, std::uint32_t options) {
        // Checking the UTF-8 again at every match would take quadratic time.
        return pcre2_match(code, reinterpret_cast<PCRE2_SPTR>(text.data()), text.size(), start,
                           options | PCRE2_NO_UTF_CHECK, data.get(), nullptr);
    };

    std::vector<Range> matches;
    for (size_t at = 0; at < text.size();) {
        int result = matchFrom(at, 0);
        if (result == PCRE2_ERROR_JIT_STACKLIMIT) result = matchFrom(at, PCRE2_NO_JIT);
        if (result == PCRE2_ERROR_NOMATCH) break;
        if (result < 0) throw std::runtime_error("a pattern failed on this text: " + describeError(result));
        const PCRE2_SIZE* span = pcre2_get_ovector_pointer(data.get());
        at = span[1];
        if (span[1] > span[0]) {
            matches.push_back({static_cast<int64_t>(span[0]), static_cast<int64_t>(span[1])});
        } else if (at < text.size()) {
            at += utf8Length(text.substr(at));
        }
    }
    return matches;
}

std::string Pattern::replaceAll(std::string_view text, std::string_view replacement) const {
    std::string result;
    int64_t copied = 0;
    for (const Range match : findAll(text)) {
        result.append(slice(text, {copied, match.begin})).append(replacement);
        copied = match.end;
    }
    return result.append(text.substr(copied));
}

}  // namespace genscope::text
