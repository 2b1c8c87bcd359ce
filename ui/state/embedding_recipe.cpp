#include "ui/state/embedding_recipe.h"

#include <cmath>
#include <numeric>
#include <random>

#include <fmt/format.h>

#include "core/base/strings.h"

namespace genscope::ui {

double lengthOfRow(const FloatArray& rows, int64_t row) {
    const auto first = rows.values.begin() + row * rows.shape[1];
    return std::sqrt(std::inner_product(first, first + rows.shape[1], first, 0.0));
}

Segment Recipe::cook(int64_t row) const {
    const FloatArray& all = original->embeddings;
    const int64_t width = all.shape[1];
    Segment segment{.kind = Segment::Kind::Embeddings, .row = row, .source = original->source};
    if (rows.size() != all.shape[0]) segment.source += fmt::format("[{}:{}]", rows.begin, rows.end);
    if (length || factor != 1) segment.source += " rescaled";
    segment.embeddings.shape = {rows.size(), width};
    for (int64_t index = rows.begin; index < rows.end; ++index) {
        const double own = lengthOfRow(all, index);
        const double scale = factor * (length && own > 0 ? *length / own : 1);
        for (const float value : std::span(all.values).subspan(index * width, width))
            segment.embeddings.values.push_back(static_cast<float>(value * scale));
    }
    return segment;
}

Segment prefixFromNoise(const ModelInfo& model, int64_t rows, std::uint64_t seed) {
    std::mt19937_64 random(seed);
    std::normal_distribution<double> normal(0,
                                            model.embeddingNorm > 0 ? model.embeddingNorm / std::sqrt(model.width) : 1);
    Segment segment{.kind = Segment::Kind::Embeddings, .source = "noise", .embeddings = {{rows, model.width}}};
    std::generate_n(std::back_inserter(segment.embeddings.values), rows * model.width,
                    [&] { return static_cast<float>(normal(random)); });
    return segment;
}

InputList::Entries inPlaceOf(InputList::Entries entries, const std::shared_ptr<const Segment>& entry,
                             const std::string& placeholder) {
    std::erase(entries, entry);
    for (auto host = entries.begin(); host != entries.end() && !placeholder.empty(); ++host) {
        const Segment& whole = **host;
        Segment before{.kind = whole.kind, .row = whole.row, .role = whole.role};
        Segment after = before;
        const auto id = std::ranges::find(whole.ids, parseInteger(placeholder).value_or(-1));
        if (const size_t at = whole.text.find(placeholder); at != std::string::npos) {
            before.text = whole.text.substr(0, at);
            after.text = whole.text.substr(at + placeholder.size());
        } else if (whole.kind == Segment::Kind::Ids && id != whole.ids.end()) {
            before.ids.assign(whole.ids.begin(), id);
            after.ids.assign(id + 1, whole.ids.end());
        } else {
            continue;
        }
        Segment moved = *entry;
        moved.row = whole.row;
        InputList::Entries parts{moved.row == entry->row ? entry : std::make_shared<const Segment>(moved)};
        // Text that begins a row stays even if it is empty, since it brings the tokenizer's start token.
        const bool beginsRow =
            whole.kind == Segment::Kind::Text && (host == entries.begin() || (*(host - 1))->row != whole.row);
        if (beginsRow || !before.text.empty() || !before.ids.empty())
            parts.insert(parts.begin(), std::make_shared<const Segment>(before));
        if (!after.text.empty() || !after.ids.empty()) parts.push_back(std::make_shared<const Segment>(after));
        entries.insert(entries.erase(host), parts.begin(), parts.end());
        return entries;
    }
    throw InputError(placeholder, "the input that is waiting to be fed does not contain this placeholder");
}

}  // namespace genscope::ui
