#include <algorithm>

#include <fmt/format.h>

#include "core/trace/attachments.h"
#include "core/trace/session_info.h"
#include "core/trace/step_record.h"

namespace genscope {

const Placeholder* SpecialTokens::findPlaceholder(int64_t id) const {
    const auto found = std::ranges::find(placeholders, id, &Placeholder::id);
    return found == placeholders.end() ? nullptr : &*found;
}

bool ModelInfo::isEos(int64_t id) const {
    return tokens.eos == id || std::ranges::count(eosIds, id) > 0;
}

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

Runs MaskRecord::slotsSeen(int64_t row, int64_t query) const {
    Runs slots = runsOf(rows == 1 ? 0 : row, query);
    for (Range& run : slots) run = {run.begin + firstKey, run.end + firstKey};
    return slots;
}

bool MaskRecord::fits(const StepOutline& step) const {
    if (rows != step.rows && rows != 1) return false;
    if (kind == kRecurrent) return queries == 1 && keys == step.fed;
    return queries == step.fed && firstKey + keys >= step.past + step.fed;
}

const KeyRead* MaskRecord::findRead(int64_t sequence) const {
    const auto found = std::ranges::lower_bound(reads, sequence, {}, &KeyRead::sequence);
    return found != reads.end() && found->sequence == sequence ? &*found : nullptr;
}

const SequenceRecord& StepRecord::sequenceAt(int64_t row, int64_t index) const {
    const auto placeOf = [](const SequenceRecord& sequence) { return std::pair(sequence.row, sequence.begin); };
    const auto after = std::ranges::upper_bound(sequences, std::pair(row, index), {}, placeOf);
    return after == sequences.begin() ? *after : *std::prev(after);
}

const RowRecord* StepRecord::outcomeOf(const SequenceRecord& sequence) const {
    if (sequence.outcome) return &*sequence.outcome;
    if (rowRecords.empty()) return nullptr;
    const RowRecord& outcome = rowRecords[sequence.row];
    return outcome.choiceIndex && sequence.covers(*outcome.choiceIndex) ? &outcome : nullptr;
}

int64_t StepRecord::chosenFor(const SequenceRecord& sequence) const {
    if (sequence.chosen) return *sequence.chosen;
    return sequence.begin + sequence.fed == fed ? chosen[sequence.row] : kNoToken;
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

void Verdict::lose(const std::string& why) {
    complete = false;
    if (std::ranges::count(lost, why) == 0) lost.push_back(why);
}

}  // namespace genscope
