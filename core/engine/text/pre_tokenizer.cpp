#include <map>

#include <nlohmann/json.hpp>

#include "core/base/byte_level.h"
#include "core/engine/text/pattern.h"
#include "core/engine/text/stages.h"

namespace genscope::text {
namespace {

/// What becomes of the text that a split's pattern matches.
enum class Matches { Removed, Isolated, MergedWithPrevious, MergedWithNext, Contiguous };

bool joins(Matches behaviour, bool previousMatched, bool matched) {
    switch (behaviour) {
        case Matches::MergedWithPrevious: return matched && !previousMatched;
        case Matches::MergedWithNext: return previousMatched && !matched;
        case Matches::Contiguous: return previousMatched == matched;
        default: return false;
    }
}

std::vector<Word> split(const Word& word, const Pattern& pattern, Matches behaviour, bool invert = false) {
    std::vector<Word> words;
    bool previousMatched = false;
    const auto add = [&](Range range, bool matched) {
        if (range.size() == 0 || (matched && behaviour == Matches::Removed)) return;
        if (words.empty() || !joins(behaviour, previousMatched, matched)) {
            words.push_back({"", word.startsInput && range.begin == 0});
        }
        words.back().text += slice(word.text, range);
        previousMatched = matched;
    };
    int64_t done = 0;
    for (const Range match : pattern.findAll(word.text)) {
        add({done, match.begin}, invert);
        add(match, !invert);
        done = match.end;
    }
    add({done, std::ssize(word.text)}, invert);
    return words;
}

PreTokenizer splitting(const Pattern& pattern, Matches behaviour, bool invert = false) {
    return [=](const Word& word) { return split(word, pattern, behaviour, invert); };
}

Matches behaviourNamed(const std::string& name) {
    static const std::map<std::string, Matches> kBehaviours{
        {"Removed", Matches::Removed},
        {"Isolated", Matches::Isolated},
        {"MergedWithPrevious", Matches::MergedWithPrevious},
        {"MergedWithNext", Matches::MergedWithNext},
        {"Contiguous", Matches::Contiguous},
    };
    if (!kBehaviours.contains(name)) throw Unsupported("split behaviour", name);
    return kBehaviours.at(name);
}

PreTokenizer byteLevel(const Json& spec) {
    // The file format implies GPT-2's pattern here and does not store it.
    const auto pattern =
        Pattern::regex(R"('s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+)");
    return
        [pattern, addSpace = spec.value("add_prefix_space", true), splits = spec.value("use_regex", true)](Word word) {
            if (addSpace && !word.text.starts_with(' ')) word.text.insert(0, " ");
            auto words = splits ? split(word, pattern, Matches::Isolated) : std::vector{word};
            for (Word& each : words) each.text = spellBytes(each.text);
            return words;
        };
}

PreTokenizer metaspace(const Json& spec) {
    const std::string mark = spec.at("replacement");
    const std::string scheme = spec.value("prepend_scheme", spec.value("add_prefix_space", true) ? "always" : "never");
    return [mark, scheme, splits = spec.value("split", true)](Word word) {
        word.text = Pattern::literal(" ").replaceAll(word.text, mark);
        const bool prepends = scheme == "always" || (scheme == "first" && word.startsInput);
        if (prepends && !word.text.starts_with(mark)) word.text.insert(0, mark);
        return splits ? split(word, Pattern::literal(mark), Matches::MergedWithNext) : std::vector{word};
    };
}

PreTokenizer sequenceOf(const Json& specs) {
    std::vector<PreTokenizer> stages;
    for (const Json& spec : specs) stages.push_back(makePreTokenizer(spec));
    return [stages](const Word& whole) {
        std::vector<Word> words{whole};
        for (const PreTokenizer& stage : stages) {
            std::vector<Word> finer;
            for (const Word& word : words) {
                for (Word& part : stage(word)) finer.push_back(std::move(part));
            }
            words = std::move(finer);
        }
        return words;
    };
}

}  // namespace

PreTokenizer makePreTokenizer(const Json& spec) {
    if (spec.is_null()) return sequenceOf(Json::array());
    const std::string type = spec.at("type");
    if (type == "Sequence") return sequenceOf(spec.at("pretokenizers"));
    if (type == "ByteLevel") return byteLevel(spec);
    if (type == "Metaspace") return metaspace(spec);
    if (type == "Digits") {
        return splitting(Pattern::regex(spec.value("individual_digits", false) ? R"(\p{N})" : R"(\p{N}+)"),
                         Matches::Isolated);
    }
    if (type == "Split") {
        return splitting(Pattern::fromSpec(spec.at("pattern")), behaviourNamed(spec.at("behavior")),
                         spec.value("invert", false));
    }
    throw Unsupported("pre-tokenizer", type);
}

}  // namespace genscope::text
