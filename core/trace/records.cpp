#include "core/trace/records.h"

#include <algorithm>

#include <fmt/format.h>

namespace genscope {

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

bool StepOutline::feedsContent(int64_t row, Range places) const {
    return origins.empty() || origins[row].find_first_not_of("_.", places.begin) < static_cast<size_t>(places.end);
}

bool StepOutline::choseAny() const {
    return std::ranges::any_of(chosen, [](int64_t token) { return token != kNoToken; });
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
    return outcome.choiceIndex && covers(sequence, *outcome.choiceIndex) ? &outcome : nullptr;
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

bool isGreedy(const Sampling& sampling) {
    return sampling.temperature == 0.0 || (!sampling.temperature && !sampling.topK && !sampling.topP);
}

bool storesVerdict(const SessionInfo& session) {
    return session.redacted || session.keeps == kSomeRequests;
}

const Placeholder* findPlaceholder(const SpecialTokens& tokens, int64_t id) {
    const auto found = std::ranges::find(tokens.placeholders, id, &Placeholder::id);
    return found == tokens.placeholders.end() ? nullptr : &*found;
}

bool isEos(const ModelInfo& model, int64_t id) {
    return model.tokens.eos == id || std::ranges::count(model.eosIds, id) > 0;
}

bool hasLayerTaking(const ModelInfo& model, std::string_view mask) {
    return std::ranges::count(model.layers, mask, &LayerInfo::mask) > 0;
}

int64_t lengthOf(const Segment& segment) {
    if (segment.kind != Segment::Kind::Embeddings) return std::ssize(segment.ids);
    return segment.embeddings.shape.empty() ? 0 : segment.embeddings.shape[0];
}

bool isMedia(const RequestAttachment& attachment) {
    return attachment.kind == "image" || attachment.kind == "video" || attachment.kind == "audio";
}

bool wasChanged(const InputRecord& input) {
    return input.before && input.after && input.before != input.after;
}

Runs slotsSeen(const MaskRecord& mask, int64_t row, int64_t query) {
    Runs slots = runsOf(mask, mask.rows == 1 ? 0 : row, query);
    for (Range& run : slots) run = {run.begin + mask.firstKey, run.end + mask.firstKey};
    return slots;
}

bool fits(const MaskRecord& mask, const StepOutline& step) {
    if (mask.rows != step.rows && mask.rows != 1) return false;
    if (mask.kind == kRecurrent) return mask.queries == 1 && mask.keys == step.fed;
    return mask.queries == step.fed && mask.firstKey + mask.keys >= step.past + step.fed;
}

const KeyRead* findRead(const MaskRecord& mask, int64_t sequence) {
    const auto found = std::ranges::lower_bound(mask.reads, sequence, {}, &KeyRead::sequence);
    return found != mask.reads.end() && found->sequence == sequence ? &*found : nullptr;
}

bool isError(const Finding& finding) {
    return finding.severity == kError;
}

bool covers(const Finding& finding, int64_t step) {
    return finding.step <= step && step <= finding.lastStep;
}

void markIncomplete(Verdict& verdict, const std::string& why) {
    verdict.complete = false;
    if (std::ranges::count(verdict.lost, why) == 0) verdict.lost.push_back(why);
}

}  // namespace genscope
