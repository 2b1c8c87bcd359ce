#include <fmt/format.h>

#include "core/charts/comparison_charts.h"
#include "core/report/contents.h"
#include "core/report/svg.h"
#include "core/trace/describe.h"
#include "core/trace/secrets.h"

namespace genscope {

ComparisonContents::ComparisonContents(const std::shared_ptr<const Explanation>& told)
    : title(told->cause        ? told->cause->rule
            : told->diverges() ? "the two agree"
                               : "nothing could be compared"),
      sentences{describeWhere(*told), headlineOf(*told), told->drift ? describeDrift(*told->drift) : ""},
      differences(summariseDifferences(told->differences)) {
    constexpr size_t kMostNext = 5;
    sentences.insert(sentences.end(), told->notes.begin(), told->notes.end());
    std::erase(sentences, "");
    const Secrets secrets;
    const std::array lines{told->lineInFirst, told->cause && !told->cause->places.empty()
                                                  ? std::optional(told->cause->places[0])
                                                  : std::nullopt};
    for (size_t side = 0; side < 2; ++side) {
        const std::string whose = side == 0 ? "first" : "second";
        quotes.emplace_back(whose, secrets.maskedCommand(told->names.at(side)));
        if (const auto& line = lines.at(side)) quotes.emplace_back(whose + ", " + describeLine(*line), line->statement);
        const std::vector<int64_t>& ids = told->diff.sequences.at(side);
        const TokenPieces& pieces = told->pieces.at(side);
        const auto text =
            textOf(ids, [&](int64_t id) { return pieces.contains(id) ? std::optional(pieces.at(id)) : std::nullopt; });
        if (!ids.empty()) quotes.emplace_back(whose + ", text", text.value_or(fmt::to_string(fmt::join(ids, ","))));
        const TopK& top = told->diff.predictions.at(side);
        std::vector<std::string> next;
        for (size_t rank = 0; rank < std::min({top.ids.size(), top.probabilities.size(), kMostNext}); ++rank)
            next.push_back(
                fmt::format(R"("{}" {:.1f}%)", tokenTextIn(*told, side, top.ids[rank]), 100 * top.probabilities[rank]));
        if (!next.empty()) quotes.emplace_back(whose + ", next token", fmt::to_string(fmt::join(next, ", ")));
    }
    for (auto& [label, text] : quotes) text = secrets.masked(text);
    for (auto* texts : {&sentences, &differences}) {
        for (std::string& text : *texts) text = secrets.masked(text);
    }
    if (const Chart chart = partsChart(told); chart.whyEmpty.empty()) picture = svgOf(chart);
}

}  // namespace genscope
