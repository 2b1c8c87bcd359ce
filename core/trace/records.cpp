#include <algorithm>

#include <fmt/format.h>

#include "core/trace/session_info.h"
#include "core/trace/step_record.h"

namespace genscope {

bool ModelInfo::hasLayerTaking(std::string_view mask) const {
    return std::ranges::any_of(layers, [&](const LayerInfo& layer) { return layer.mask == mask; });
}

int64_t Segment::length() const {
    if (kind != Kind::Embeddings) return std::ssize(ids);
    return embeddings.shape.empty() ? 0 : embeddings.shape[0];
}

std::string formatDigest(Digest digest) {
    return fmt::format("{:016x}", static_cast<std::uint64_t>(digest));
}

int64_t StepOutline::idAt(int64_t row, int64_t index) const {
    if (ids.values.empty()) return kNoToken;
    return ids.values[(row * fed + index) * (ids.shape.size() == 3 ? ids.shape[2] : 1)];
}

std::optional<int64_t> StepOutline::positionAt(int64_t row, int64_t index, int64_t axis) const {
    const Shape& shape = positions.shape;
    if (positions.values.empty() || index >= shape.back()) return std::nullopt;
    const int64_t givenRows = shape.size() > 1 ? shape[shape.size() - 2] : 1;
    if (givenRows > 1 && row >= givenRows) return std::nullopt;
    return positions.values[(axis * givenRows + (givenRows > 1 ? row : 0)) * shape.back() + index];
}

bool StepOutline::choseAny() const {
    return std::ranges::any_of(chosen, [](int64_t token) { return token != kNoToken; });
}

const FedEmbedding* StepRecord::findEmbedding(int64_t row, int64_t index) const {
    const auto placeOf = [](const FedEmbedding& embedding) { return std::pair(embedding.row, embedding.index); };
    const auto found = std::ranges::lower_bound(embeddings, std::pair(row, index), {}, placeOf);
    return found != embeddings.end() && placeOf(*found) == std::pair(row, index) ? &*found : nullptr;
}

const LayerRecord* StepRecord::findLayer(int64_t layer) const {
    const auto found = std::ranges::find(layers, layer, &LayerRecord::layer);
    return found == layers.end() ? nullptr : &*found;
}

}  // namespace genscope
