#include "core/engine/text/bpe.h"

#include <queue>
#include <tuple>

#include <fmt/format.h>
#include <nlohmann/json.hpp>

#include "core/base/strings.h"
#include "core/engine/text/stages.h"

namespace genscope::text {
namespace {

constexpr int64_t kMergedAway = -1;

std::uint64_t pairKey(int64_t left, int64_t right) {
    return static_cast<std::uint64_t>(left) << 32 | static_cast<std::uint64_t>(right);
}

}  // namespace

void refuseOtherModels(const Json& spec) {
    // The oldest files, GPT-2's among them, do not name their model.
    const std::string type = spec.value("type", spec.contains("merges") ? "BPE" : "without merges");
    if (type != "BPE") throw Unsupported("model", type);
    for (const char* option : {"continuing_subword_prefix", "end_of_word_suffix", "dropout"}) {
        const Json value = spec.value(option, Json());
        // NOLINTNEXTLINE(readability-container-size-empty): to JSON, an empty string is not `empty()`
        if (!value.is_null() && value != "" && value != 0) throw Unsupported("BPE option", option);
    }
}

Bpe::Bpe(const Json& spec) {
    refuseOtherModels(spec);
    fuseUnknown_ = spec.value("fuse_unk", false);
    byteFallback_ = spec.value("byte_fallback", false);
    wholeWordsFirst_ = spec.value("ignore_merges", false);
    for (const auto& [token, id] : spec.at("vocab").get_ref<const Json::object_t&>()) {
        ids_[token] = id.get<std::uint32_t>();
        tokens_[id.get<std::uint32_t>()] = token;
    }
    if (spec.value("unk_token", Json()).is_string()) unknown_ = idOf(spec["unk_token"]);

    int64_t rank = 0;
    for (const Json& merge : spec.at("merges")) {
        if (merge.is_array()) {
            addMerge(merge.at(0), merge.at(1), rank++);
            continue;
        }
        const auto& pair = merge.get_ref<const std::string&>();
        const size_t space = pair.find(' ');
        if (space == std::string::npos) throw std::runtime_error("the merge \"" + pair + "\" is not a pair");
        addMerge(pair.substr(0, space), pair.substr(space + 1), rank++);
    }
}

void Bpe::addMerge(const std::string& left, const std::string& right, int64_t rank) {
    const auto leftId = idOf(left);
    const auto rightId = idOf(right);
    const auto result = idOf(left + right);
    if (!leftId || !rightId || !result) {
        throw std::runtime_error(fmt::format(R"(the merge of "{}" and "{}" is not in the vocabulary)", left, right));
    }
    merges_[pairKey(*leftId, *rightId)] = {rank, *result};
}

const Bpe::Merge* Bpe::findMerge(int64_t left, int64_t right) const {
    const auto found = merges_.find(pairKey(left, right));
    return found == merges_.end() ? nullptr : &found->second;
}

std::optional<int64_t> Bpe::idOf(const std::string& token) const {
    const auto found = ids_.find(token);
    return found == ids_.end() ? std::nullopt : std::optional(found->second);
}

const std::string* Bpe::tokenOf(int64_t id) const {
    const auto found = tokens_.find(id);
    return found == tokens_.end() ? nullptr : &found->second;
}

bool Bpe::appendFallbackBytes(std::string_view character, std::vector<int64_t>& ids) const {
    std::vector<int64_t> bytes;
    for (const char byte : character) {
        const auto id = idOf(fmt::format("<0x{:02X}>", static_cast<unsigned char>(byte)));
        if (!id) return false;
        bytes.push_back(*id);
    }
    ids.insert(ids.end(), bytes.begin(), bytes.end());
    return true;
}

std::vector<int64_t> Bpe::characterIds(std::string_view word) const {
    std::vector<int64_t> ids;
    bool afterUnknown = false;
    while (!word.empty()) {
        const std::string character(word.substr(0, utf8Length(word)));
        word.remove_prefix(character.size());
        const auto id = idOf(character);
        if (id) ids.push_back(*id);
        const bool known = id || (byteFallback_ && appendFallbackBytes(character, ids));
        if (!known && unknown_ && !(fuseUnknown_ && afterUnknown)) ids.push_back(*unknown_);
        afterUnknown = !known;
    }
    return ids;
}

void Bpe::encode(std::string_view word, std::vector<int64_t>& ids) const {
    if (const auto whole = wholeWordsFirst_ ? idOf(std::string(word)) : std::nullopt) {
        ids.push_back(*whole);
        return;
    }
    // A linked list and a heap keep this n log n: SentencePiece-style files make the whole text one word.
    std::vector<int64_t> symbols = characterIds(word);
    const auto count = std::ssize(symbols);
    std::vector<int64_t> previous(count);
    std::vector<int64_t> next(count);
    using Candidate = std::tuple<int64_t, int64_t>;  // rank, left symbol
    std::priority_queue<Candidate, std::vector<Candidate>, std::greater<>> candidates;
    const auto mergeAt = [&](int64_t left) {
        const bool isPair = left >= 0 && symbols[left] != kMergedAway && next[left] < count;
        return isPair ? findMerge(symbols[left], symbols[next[left]]) : nullptr;
    };
    const auto propose = [&](int64_t left) {
        if (const Merge* merge = mergeAt(left)) candidates.emplace(merge->rank, left);
    };
    for (int64_t at = 0; at < count; ++at) {
        previous[at] = at - 1;
        next[at] = at + 1;
        propose(at);
    }
    while (!candidates.empty()) {
        const auto [rank, left] = candidates.top();
        candidates.pop();
        const Merge* merge = mergeAt(left);
        if (merge == nullptr || merge->rank != rank) continue;
        symbols[left] = merge->result;
        symbols[next[left]] = kMergedAway;
        next[left] = next[next[left]];
        if (next[left] < count) previous[next[left]] = left;
        propose(previous[left]);
        propose(left);
    }
    for (int64_t at = 0; at < count; at = next[at]) ids.push_back(symbols[at]);
}

}  // namespace genscope::text
