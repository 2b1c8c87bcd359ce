#include "core/compare/prompts.h"

#include <algorithm>
#include <ranges>

#include <fmt/format.h>

#include "core/base/strings.h"

namespace genscope {
namespace {

/// What is left of two sequences without their common beginning and end.
template <typename View>
std::pair<View, View> middlesOf(View a, View b, size_t& before) {
    before = std::ranges::mismatch(a, b).in1 - a.begin();
    size_t after = 0;
    while (before + after < std::min(a.size(), b.size()) && a[a.size() - 1 - after] == b[b.size() - 1 - after]) ++after;
    return {View(a.data() + before, a.size() - before - after), View(b.data() + before, b.size() - before - after)};
}

std::string listOf(std::span<const int64_t> ids, const PieceOf& pieceOf) {
    constexpr size_t kMostListed = 6;
    std::vector<std::string> words;
    for (const int64_t id : ids.first(std::min(ids.size(), kMostListed))) {
        const auto piece = pieceOf(id);
        words.push_back(id == kNoToken ? "an embedding row"
                        : piece        ? fmt::format("{} {}", id, inQuotes(*piece))
                                       : std::to_string(id));
    }
    return fmt::format("[{}{}]", fmt::join(words, ", "),
                       ids.size() > kMostListed ? fmt::format(", and {} more", ids.size() - kMostListed) : "");
}

std::string withoutSpaces(std::string_view text) {
    std::string kept(text);
    std::erase(kept, ' ');
    return kept;
}

}  // namespace

std::string inQuotes(std::string_view text) {
    constexpr size_t kLongest = 120;
    return fmt::format(R"("{}{}")", printable(toUtf8Lossy(text.substr(0, kLongest))),
                       text.size() > kLongest ? "…" : "");
}

std::string describeToken(int64_t id, const PieceOf& pieceOf) {
    const auto piece = pieceOf(id);
    return fmt::format("token {}{}", id, piece ? " (" + inQuotes(*piece) + ")" : "");
}

std::string describeTexts(std::string_view a, std::string_view b, const std::string& what) {
    size_t before = 0;
    const auto [inA, inB] = middlesOf(a, b, before);
    if (inA.empty()) return fmt::format("The second {} has {}, which the first lacks.", what, inQuotes(inB));
    if (inB.empty()) return fmt::format("The second {} lacks {}.", what, inQuotes(inA));
    if (withoutSpaces(inA) == withoutSpaces(inB) && inB.size() < inA.size())
        return fmt::format("The second {} has lost its spaces: it reads {}, and the first reads {}.", what, inQuotes(b),
                           inQuotes(a));
    // With a little of what comes before, so that a changed letter can be found.
    const size_t lead =
        before - std::min(before, a.rfind(' ', before) == std::string_view::npos ? 0 : a.rfind(' ', before) + 1);
    return fmt::format("The second {} has {} where the first has {}.", what,
                       inQuotes(b.substr(before - lead, lead + inB.size())),
                       inQuotes(a.substr(before - lead, lead + inA.size())));
}

std::string describePrompts(std::span<const int64_t> a, std::span<const int64_t> b, const PieceOf& piecesOfA,
                            const PieceOf& piecesOfB) {
    size_t before = 0;
    const auto [inA, inB] = middlesOf(a, b, before);
    // One program may have no tokenizer that genscope can see.
    const PieceOf ofA = [&](int64_t id) { return piecesOfA(id) ? piecesOfA(id) : piecesOfB(id); };
    const PieceOf ofB = [&](int64_t id) { return piecesOfB(id) ? piecesOfB(id) : piecesOfA(id); };
    if (inB.empty())
        return fmt::format("At position {}, the second prompt lacks the tokens {}.", before, listOf(inA, ofA));
    if (inA.empty()) {
        const bool repeats = inB.size() == 1 && before > 0 && b[before - 1] == inB[0];
        return repeats ? fmt::format("The second prompt has {} twice{}.", describeToken(inB[0], ofB),
                                     before == 1 ? " at its start" : "")
                       : fmt::format("At position {}, the second prompt has the extra tokens {}.", before,
                                     listOf(inB, ofB));
    }
    std::string ids = fmt::format("From position {}, the second prompt has the tokens {} where the first has {}.",
                                  before, listOf(inB, ofB), listOf(inA, ofA));
    const auto isSpelled = [](std::span<const int64_t> all, const PieceOf& pieceOf) {
        return std::ranges::all_of(all, [&](int64_t id) { return pieceOf(id).has_value(); });
    };
    if (!isSpelled(inA, ofA) || !isSpelled(inB, ofB)) return ids;
    const std::string textOfA = textOf(a, ofA).value_or("");
    const std::string textOfB = textOf(b, ofB).value_or("");
    return (textOfA == textOfB ? "The two prompts have the same text, but it is tokenised differently."
                               : describeTexts(textOfA, textOfB, "prompt")) +
           " " + ids;
}

}  // namespace genscope
