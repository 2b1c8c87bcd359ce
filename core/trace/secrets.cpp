#include "core/trace/secrets.h"

#include <algorithm>
#include <sstream>

#include <fmt/format.h>
#include <nlohmann/json.hpp>
#include <pcre2.h>

#include "core/base/home.h"
#include "core/base/json.h"
#include "core/base/shell.h"
#include "core/trace/codec.h"

namespace genscope {
namespace {

constexpr const char* kSecretPatterns =
#include "secrets.inc"
    ;
constexpr std::string_view kMasked = "***";

/// An expression with a group named "secret".
class SecretPattern {
public:
    explicit SecretPattern(const std::string& expression) {
        int error = 0;
        PCRE2_SIZE offset = 0;
        code_.reset(pcre2_compile(reinterpret_cast<PCRE2_SPTR>(expression.data()), expression.size(), PCRE2_CASELESS,
                                  &error, &offset, nullptr),
                    pcre2_code_free);
        if (!code_) throw std::logic_error("a pattern of secrets is invalid: " + expression);
        pcre2_jit_compile(code_.get(), PCRE2_JIT_COMPLETE);
        group_ = pcre2_substring_number_from_name(code_.get(), reinterpret_cast<PCRE2_SPTR>("secret"));
    }

    /// Puts `mark` in the place of each secret, but for its line breaks, and adds it to `found`.
    void replace(std::string& text, std::string_view mark, std::set<std::string>* found = nullptr) const {
        const std::unique_ptr<pcre2_match_data, decltype(&pcre2_match_data_free)> match(
            pcre2_match_data_create_from_pattern(code_.get(), nullptr), pcre2_match_data_free);
        const auto matchFrom = [&](size_t start, std::uint32_t options) {
            return pcre2_match(code_.get(), reinterpret_cast<PCRE2_SPTR>(text.data()), text.size(), start, options,
                               match.get(), nullptr);
        };
        for (size_t at = 0; at < text.size();) {
            int result = matchFrom(at, 0);
            if (result == PCRE2_ERROR_JIT_STACKLIMIT) result = matchFrom(at, PCRE2_NO_JIT);
            if (result == PCRE2_ERROR_NOMATCH) return;
            if (result < 0) throw std::runtime_error("a text could not be searched for secrets");
            const PCRE2_SIZE* span = pcre2_get_ovector_pointer(match.get()) + (2 * group_);
            const std::string secret = text.substr(span[0], span[1] - span[0]);
            const std::string put = std::string(mark).append(std::ranges::count(secret, '\n'), '\n');
            if (found != nullptr) found->insert(secret);
            text.replace(span[0], secret.size(), put);
            at = span[0] + put.size();
        }
    }

private:
    std::shared_ptr<pcre2_code> code_;
    std::ptrdiff_t group_ = 0;
};

void replaceEach(std::string& text, std::string_view from, std::string_view to) {
    for (size_t at = 0; (at = text.find(from, at)) != std::string::npos; at += to.size())
        text.replace(at, from.size(), to);
}

std::vector<SecretPattern> readPatterns() {
    std::vector<SecretPattern> patterns;
    std::map<std::string, std::string> parts;
    std::istringstream lines(kSecretPatterns);
    for (std::string line; std::getline(lines, line);) {
        if (line.empty() || line.starts_with('#')) continue;
        for (const auto& [name, part] : parts) replaceEach(line, name, part);
        if (const size_t sign = line.find(" := "); sign != std::string::npos) {
            parts[line.substr(0, sign)] = line.substr(sign + 4);
        } else {
            patterns.emplace_back(line);
        }
    }
    return patterns;
}

std::string maskedByPatterns(std::string text, std::set<std::string>* found = nullptr) {
    static const std::vector<SecretPattern> kPatterns = readPatterns();
    for (const SecretPattern& pattern : kPatterns) pattern.replace(text, kMasked, found);
    return text;
}

/// A trace may come from another user's machine.
std::string withoutHomes(std::string_view text, std::string_view mark) {
    static const SecretPattern kAnyHome(
        R"((?:(?<![\w~-])|(?<=-[a-z]))(?P<secret>(?-i:/home|/Users)/[\w-]+(?:\.[\w-]+)*))");
    std::string shortened = withHomeShortened(text, mark);
    kAnyHome.replace(shortened, mark);
    return shortened;
}

/// Masks the values of the flags whose names say that they are secrets.
void maskFlags(std::vector<std::string>& words, std::set<std::string>* found) {
    std::string flag;  // that the next word is a value of
    for (std::string& word : words) {
        const bool isFlag = word.starts_with('-');
        const size_t sign = isFlag ? word.find('=') : std::string::npos;
        const std::string name = isFlag ? word.substr(0, sign) : flag;
        const bool isBare = isFlag && sign == std::string::npos;
        flag = isBare || name.ends_with("keys") ? name : "";
        if (isBare || name.empty()) continue;
        const size_t begin = isFlag ? sign + 1 : 0;
        std::string value = word.substr(begin);
        std::ranges::replace_if(value, [](char c) { return c == '"' || c == '\n'; }, '_');
        if (!maskedByPatterns(fmt::format("{}=\"{}\"", name, value)).ends_with(fmt::format("=\"{}\"", kMasked)))
            continue;
        if (found != nullptr) found->insert(word.substr(begin));
        word.replace(begin, std::string::npos, kMasked);
    }
}

}  // namespace

Secrets::Secrets(const SessionInfo& session) {
    // A shorter one could as well be an ordinary word.
    constexpr size_t kShortest = 6;
    std::vector<std::string> words = splitCommand(session.command);
    maskFlags(words, &known_);
    words.push_back(session.script);
    for (const std::string& text : words) maskedByPatterns(text, &known_);
    std::erase_if(known_, [](const std::string& secret) { return secret.size() < kShortest; });
}

std::string Secrets::withoutSecrets(std::string_view text) const {
    std::string result = maskedByPatterns(std::string(text));
    // Backwards, so that one which begins another comes after it.
    for (auto secret = known_.rbegin(); secret != known_.rend(); ++secret) replaceEach(result, *secret, kMasked);
    return result;
}

std::string Secrets::masked(std::string_view text) const {
    return withoutHomes(withoutSecrets(text), "~");
}

std::string Secrets::maskedJson(std::string_view json) const {
    constexpr size_t kMostKept = 1 << 16;
    if (literals_.size() > kMostKept) literals_.clear();
    std::string result;
    for (size_t begin = 0; (begin = json.find('"')) != std::string_view::npos;) {
        size_t end = begin + 1;
        while (end < json.size() && json[end] != '"') end += json[end] == '\\' ? 2 : 1;
        if (end >= json.size()) break;
        const std::string_view literal = json.substr(begin, end + 1 - begin);
        result += json.substr(0, begin);
        json.remove_prefix(end + 1);
        if (json.starts_with(':')) {
            result += literal;  // the name of a field
            continue;
        }
        const auto [known, isNew] = literals_.try_emplace(std::string(literal), literal);
        if (const Json text = isNew ? Json::parse(literal, nullptr, false) : Json(); text.is_string()) {
            const std::string safe = masked(text.get_ref<const std::string&>());
            if (text != safe) known->second = dumpJson(safe);
        }
        result += known->second;
    }
    return result.append(json);
}

std::string Secrets::maskedCommand(std::string_view command) const {
    std::vector<std::string> words = splitCommand(command);
    maskFlags(words, nullptr);
    for (std::string& word : words) word = withoutHomes(withoutSecrets(word), kHomeInWord);
    return joinCommand(words);
}

bool maskSecrets(Database& trace, int64_t formatVersion) {
    std::string stored;
    if (Query row = trace.query("SELECT info FROM session"); row.next()) stored = row.bytes(0);
    const auto session = codec::decode<SessionInfo>(stored);
    const Secrets secrets(session);
    Json safe = Json::parse(secrets.maskedJson(stored));
    if (!session.command.empty()) safe["command"] = secrets.maskedCommand(session.command);
    bool hasChanged = safe != Json::parse(stored);
    if (hasChanged) trace.execute("UPDATE session SET info = ?", dumpJson(safe));

    std::vector<std::string> tables{"models", "segments", "details", "attachments"};
    if (formatVersion > 1) tables.insert(tables.end(), {"requests", "ending"});
    for (const std::string& table : tables) {
        for (Query rows = trace.query("SELECT rowid, info FROM " + table); rows.next();) {
            const std::string info = secrets.maskedJson(rows.bytes(1));
            if (info == rows.bytes(1)) continue;
            trace.execute(fmt::format("UPDATE {} SET info = ? WHERE rowid = ?", table), info, rows.integer(0));
            hasChanged = true;
        }
    }
    return hasChanged;
}

}  // namespace genscope
