#pragma once

#include "core/charts/chart.h"
#include "core/compare/explanation.h"

/// The views of a comparison. Only positions that both runs were fed alike are in them.
namespace genscope {

/// A bar for each part, on a logarithmic scale: how far apart what it adds is.
Chart partsChart(const std::shared_ptr<const Explanation>& told);

/// Layers × positions of one row.
Chart differenceChart(const std::shared_ptr<const Explanation>& told, int64_t row);

/// One line of two next-token distributions.
struct NextToken {
    std::string text;
    std::array<std::optional<float>, 2> probabilities;  // nothing where it is not among that run's likeliest
};

std::vector<NextToken> nextTokensOf(const Explanation& told);

/// Its piece, or its id without a tokenizer.
std::string tokenTextIn(const Explanation& told, size_t side, int64_t id);

}  // namespace genscope
