#include "core/trace/validate.h"

#include <algorithm>
#include <set>
#include <stdexcept>

namespace genscope {
namespace {

constexpr Range kRowCounts{1, (1 << 16) + 1};
constexpr Range kLengths{0, int64_t{1} << 31};
constexpr Range kSigned{-(int64_t{1} << 53), int64_t{1} << 53};
constexpr Range kByteCounts{0, int64_t{1} << 48};
constexpr size_t kMaxLayers = 4096;

void require(bool holds, const char* what) {
    if (!holds) throw std::runtime_error(std::string(what) + " out of range");
}

void validateRuns(const std::vector<Range>& runs, Range bounds) {
    for (const Range run : runs) require(run.begin <= run.end && bounds.contains(run), "a run of slots is");
}

bool ascends(const std::vector<Range>& runs) {
    return std::ranges::adjacent_find(runs, [](Range a, Range b) { return a.end > b.begin; }) == runs.end();
}

void validateHoldings(const std::vector<Holding>& holdings) {
    for (const Holding& holding : holdings) require(kByteCounts.contains(holding.bytes), "a size in bytes is");
}

void validateMask(const MaskRecord& mask) {
    require(kRowCounts.contains(mask.rows) && kLengths.contains(mask.queries) && kLengths.contains(mask.keys) &&
                kLengths.contains(mask.firstKey) && std::ssize(mask.runs) == mask.rows * mask.queries,
            "a mask's size is");
    for (const auto& runs : mask.runs) {
        validateRuns(runs, {0, mask.keys});
        require(ascends(runs), "a mask's runs are");
    }
}

void validateSlots(const Runs& runs) {
    validateRuns(runs, kLengths);
    require(ascends(runs), "a run of slots is");
}

void validateOutcome(const RowRecord& row, const StepOutline& step) {
    require(!row.choiceIndex || Range{0, step.fed}.contains(*row.choiceIndex), "the place of a choice is");
    require(!row.parent || Range{0, kRowCounts.end - 1}.contains(*row.parent), "a row's parent is");
    for (const TopK* top : {&row.top, &row.processed}) {
        require(top->logits.size() == top->ids.size() && top->probabilities.size() == top->ids.size(), "a top-k is");
    }
}

void validateRead(const KeyRead& read, const StepRecord& record) {
    require(Range{0, std::ssize(record.sequences)}.contains(read.sequence), "a read's sequence is");
    for (const Runs* runs : {&read.written, &read.lost, &read.rotated, &read.altered}) validateSlots(*runs);
    for (const StrayKeys& keys : read.strays) {
        require(Range{0, record.sequences[read.sequence].fed}.contains(keys.query), "a read's query is");
        validateSlots(keys.places);
    }
}

void validateCross(const StepRecord& record, Range layers) {
    require(record.sources.empty() || std::ssize(record.sources) == record.rows, "the count of sources is");
    for (const SourceRecord& source : record.sources) {
        require(kLengths.contains(source.length), "a source's length is");
        validateSlots(source.padding.value_or(Runs()));
        validateSlots(source.unmasked);
    }
    for (const CrossRead& read : record.cross) {
        validateMask(read.mask);
        require((read.mask.rows == 1 || read.mask.rows == record.rows) && read.mask.queries == record.fed &&
                    !read.layers.empty() &&
                    std::ranges::all_of(read.layers, [&](int64_t layer) { return layers.contains(layer); }),
                "a cross-attention's size is");
        for (const StaleKeys& keys : read.stale) require(Range{0, record.rows}.contains(keys.row), "a row is");
    }
}

void validateShard(const ShardRecord& shard, const StepRecord& record) {
    for (const int64_t input : shard.inputs)
        require(Range{0, std::ssize(record.inputs)}.contains(input), "an input is");
    if (const auto& kv = shard.kv) {
        require(kLengths.contains(kv->lengthBefore) && kLengths.contains(kv->lengthAfter) &&
                    kByteCounts.contains(kv->bytes) && checkedCount(kv->shape),
                "a cache's size is");
        validateRuns(kv->written, kLengths);
    }
    if (const auto& state = shard.state) {
        const Shape& shape = state->norm.shape;
        require((shape.empty() ? state->norm.values.empty() : shape.size() == 2 && shape[0] == record.rows) &&
                    state->change.shape == shape && kByteCounts.contains(state->bytes),
                "a state's size is");
    }
}

void validatePool(const PoolRecord& pool, const StepRecord& record) {
    constexpr Range kBlockSizes{1, (1 << 16) + 1};
    const auto areNumbers = [](const std::vector<int64_t>& values, int64_t least) {
        return std::ranges::all_of(values,
                                   [&](int64_t value) { return Range{least, kByteCounts.end}.contains(value); });
    };
    const auto areLayers = [&](const std::vector<int64_t>& layers) {
        return !layers.empty() && std::ranges::all_of(layers, [&](int64_t layer) { return record.findLayer(layer); });
    };
    const size_t count = record.sequences.size();
    std::set<int64_t> ids;
    for (const SequenceRecord& sequence : record.sequences) ids.insert(sequence.id);
    require(record.rows == 1 && ids.size() == count && pool.keys.size() <= kMaxLayers,
            "the sequences of a paged step are");
    for (const PagedKeys& keys : pool.keys) {
        require(areLayers(keys.layers) && kBlockSizes.contains(keys.blockSize) &&
                    std::ssize(keys.slots) == record.fed && areNumbers(keys.slots, -1),
                "a paged cache's size is");
        for (const TableChange& change : keys.changes) {
            require(Range{0, std::ssize(record.sequences)}.contains(change.sequence) &&
                        kLengths.contains(change.first) && areNumbers(change.blocks, 0),
                    "a block table is");
        }
    }
    for (const PagedStates& states : pool.states) {
        require(areLayers(states.layers) && states.slots.size() == count && states.before.size() == count &&
                    (record.failed || states.after.size() == count),
                "the count of states is");
    }
}

void validateWeights(std::span<const WeightPrint> weights) {
    for (const WeightPrint& weight : weights) {
        require(checkedCount(weight.shape) && (weight.sums.shape.empty() ? weight.sums.values.empty()
                                                                         : weight.sums.shape == Shape{4, kWeightLines}),
                "a weight's fingerprint is");
    }
}

void validatePass(const PassFigures& pass, int64_t positions) {
    const Shape& logits = pass.logits.shape;
    require(
        (pass.layers.empty() || pass.summaries.shape == Shape{std::ssize(pass.layers), positions, kProjections + 1}) &&
            std::ranges::is_sorted(pass.layers) && (logits.empty() || (logits.size() == 2 && logits[0] == positions)),
        "the shape of a witness's pass is");
    for (const int64_t layer : pass.layers) require(kLengths.contains(layer), "a witness's layer is");
    validateWeights(pass.weights);
    if (pass.operations) validate(*pass.operations);
}

}  // namespace

void validate(const ModelInfo& model) {
    require(model.layers.size() <= kMaxLayers, "the layer count is");
    validateHoldings(model.embeddingWeights);
    validateHoldings(model.headWeights);
    for (const LayerInfo& layer : model.layers) {
        require(!layer.window || (*layer.window > 0 && kLengths.contains(*layer.window)), "a window is");
        validateHoldings(layer.weights);
    }
}

void validate(const Segment& segment) {
    const Shape& shape = segment.embeddings.shape;
    require(kRowCounts.contains(segment.row + 1), "a segment's row is");
    require(shape.empty() || (shape.size() == 2 && shape[1] > 0), "a segment's shape is");
}

void validate(const Request& request) {
    for (const Prompt& prompt : request.prompts) {
        require(kLengths.contains(prompt.past), "a prompt's place is");
        validateSlots(prompt.padding);
    }
}

void validate(const Verdict& verdict) {
    for (const Finding& finding : verdict.findings) {
        require(kLengths.contains(finding.step) && kLengths.contains(finding.lastStep), "a finding's step is");
        for (const Mark& mark : finding.marks) {
            const PoolPlace place = mark.place.value_or(PoolPlace());
            for (const int64_t number : {mark.step, mark.row, mark.slot.value_or(0), place.number, place.writtenAt})
                require(kLengths.contains(number), "a finding's mark is");
            validateRuns(mark.slots, kLengths);
        }
    }
}

void validate(const ReferenceGap& gap) {
    require(kLengths.contains(gap.step) && gap.layers.size() <= kMaxLayers, "a reference's step is");
}

void validate(const ReferenceOutput& output) {
    validateSlots(output.indices);
    const Shape shape{std::ssize(output.layers), countIn(output.indices)};
    require(kLengths.contains(output.step) && kLengths.contains(output.past) &&
                std::ranges::all_of(output.windows,
                                    [](int64_t window) { return window == -1 || kLengths.contains(window); }) &&
                std::ranges::is_sorted(output.layers) &&
                std::ranges::all_of(output.layers, [](int64_t layer) { return Range{0, kMaxLayers}.contains(layer); }),
            "a reference's layer is");
    require(output.layers.empty() || (output.norm.shape == shape && output.windows.size() == output.layers.size() &&
                                      output.projection.shape == Shape{shape[0], shape[1], kProjections}),
            "a reference's size is");
    require(output.parts.shape.empty() ? output.parts.values.empty()
                                       : output.parts.shape == Shape{output.parts.shape[0], shape[1], kProjections + 1},
            "a reference's size is");
}

void validate(const Rounding& rounding) {
    require(kLengths.contains(rounding.step) && rounding.layers.size() <= kMaxLayers, "a rounding's step is");
}

void validate(const Diagnosis& diagnosis) {
    constexpr size_t kWidth = kProjections;
    require(diagnosis.ours.size() == diagnosis.parts.size() * (kWidth + 1) &&
                diagnosis.theirs.size() == diagnosis.ours.size() && diagnosis.keys.size() == diagnosis.values.size(),
            "a diagnosis's size is");
    for (const Trial& trial : diagnosis.trials) {
        require(
            trial.norm.size() == trial.layers.size() && trial.projection.size() == trial.layers.size() * kWidth &&
                std::ranges::all_of(trial.layers, [](int64_t layer) { return Range{0, kMaxLayers}.contains(layer); }),
            "a trial's size is");
    }
}

void validate(const PinnedTensor& tensor) {
    const Shape& shape = tensor.values.shape;
    require(shape.size() == 2 && shape[0] > 0 && shape[1] > 0 && tensor.origin.size() == 2 &&
                kLengths.contains(tensor.origin[0]) && kLengths.contains(tensor.origin[1]) &&
                (tensor.tokens.empty() || tensor.tokens.size() == tensor.values.values.size()),
            "a pinned tensor's shape is");
}

void validate(const StepItem& item) {
    const auto isLength = [](int64_t size) { return kLengths.contains(size); };
    require(checkedCount(item.shape) && item.axes.size() == item.shape.size() &&
                item.origin.size() == item.shape.size() && std::ranges::all_of(item.origin, isLength),
            "a tensor's shape is");
}

void validate(const StepItems& inside) {
    for (int64_t index = 0; index < std::ssize(inside.items); ++index) {
        const StepItem& item = inside.items[index];
        validate(item);
        require(!item.parent || Range{0, index}.contains(*item.parent), "an item's parent is");
    }
}

void validate(const SavedTensor& tensor) {
    validate(tensor.item);
    require(checkedCount(tensor.item.shape) == std::ssize(tensor.values.values), "a pinned tensor's size is");
}

void validate(const Note& note) {
    require(kLengths.contains(note.step), "a note's step is");
}

void validate(const ModelContents& contents) {
    validateWeights(contents.weights);
}

void validate(const OperationSlice& slice) {
    for (int64_t index = 0; index < std::ssize(slice.operations); ++index) {
        const Operation& operation = slice.operations[index];
        require(std::ranges::all_of(operation.inputs, [&](int64_t input) { return Range{0, index}.contains(input); }),
                "an operation's input is");
        for (const FloatArray* array : {&operation.values, &operation.context})
            require(array->shape.empty() == array->values.empty(), "an operation's shape is");
    }
}

void validate(const Testimony& told) {
    for (const WeightFile& file : told.files) validateWeights(file.weights);
    for (const PartialLoad& load : told.loads) validateWeights(load.dropped);
    if (!told.passes) return;
    validatePass(told.passes->ours, std::ssize(told.passes->positions));
    validatePass(told.passes->theirs, std::ssize(told.passes->positions));
}

void validate(const StepOutline& outline) {
    require(kRowCounts.contains(outline.rows) && kLengths.contains(outline.past) && kLengths.contains(outline.fed),
            "a step's size is");
    require(std::ssize(outline.origins) == (outline.isServed ? 0 : outline.rows) &&
                std::ssize(outline.chosen) == outline.rows && (!outline.isServed || outline.rows == 1),
            "the row count is");
    for (const std::string& origins : outline.origins) require(std::ssize(origins) == outline.fed, "the count fed is");
    const Shape& ids = outline.ids.shape;
    require(ids.empty() || ((ids.size() == 2 || ids.size() == 3) && ids[0] == outline.rows && ids[1] == outline.fed),
            "the shape of the ids is");
    for (const int64_t slot : outline.slots) require(kSigned.contains(slot), "a slot is");
    for (const int64_t position : outline.positions.values) require(kSigned.contains(position), "a position is");
}

void validate(const StepRecord& record, const ModelInfo& model) {
    const Range rows{0, record.rows};
    const Range layers{0, std::ssize(model.layers)};
    require(record.rowRecords.empty() || std::ssize(record.rowRecords) == record.rows, "the row count is");
    for (const EditValues& each : record.editValues)
        require(Range{0, std::ssize(record.edits)}.contains(each.edit), "the edit that has values is");
    for (const RowRecord& row : record.rowRecords) validateOutcome(row, record);
    if (const auto& draws = record.draws)
        require(draws->likeliest.size() == draws->drawn.size() && draws->peak.size() == draws->drawn.size(),
                "the count of draws is");
    for (const FedEmbedding& fed : record.embeddings) {
        require(rows.contains(fed.row) && Range{0, record.fed}.contains(fed.index), "an embedding's place is");
    }
    std::ranges::for_each(record.masks, validateMask);
    validateCross(record, layers);
    for (const NamedTensor& tensor : record.error ? record.error->tensors : std::vector<NamedTensor>())
        require(checkedCount(tensor.shape) && (tensor.extremes.empty() || tensor.extremes.size() == 2), "a shape is");
    require(!record.dropout || layers.contains(record.dropout->layer.value_or(0)), "a dropout's layer is");
    for (const InputRecord& input : record.inputs) require(kByteCounts.contains(input.bytes), "an input's size is");
    for (const TransferRecord& transfer : record.transfers) {
        require(Range{-1, layers.end + 1}.contains(transfer.layer) && kByteCounts.contains(transfer.bytes),
                "a transfer is");
    }
    for (const LayerRecord& layer : record.layers) {
        require(layers.contains(layer.layer), "a layer's number is");
        require(!layer.mask || Range{0, std::ssize(record.masks)}.contains(*layer.mask), "a layer's mask is");
        require(
            layer.norm.shape.empty() ? layer.norm.values.empty() : layer.norm.shape == Shape{record.rows, record.fed},
            "a layer's norms are");
        require(layer.projection.shape.empty() ? layer.projection.values.empty()
                                               : layer.projection.shape == Shape{record.rows, record.fed, kProjections},
                "a layer's projections are");
        for (const ShardRecord& shard : layer.shards) validateShard(shard, record);
    }
    require(record.parts.shape.empty()
                ? record.parts.values.empty()
                : record.parts.shape == Shape{record.parts.shape[0], record.rows, record.fed, kProjections + 1},
            "the summaries of the parts are");
    require(!record.error || !record.error->layer || layers.contains(*record.error->layer), "the failed layer is");
}

void validateSequences(const StepRecord& record) {
    int64_t row = 0;
    int64_t index = 0;
    for (const SequenceRecord& sequence : record.sequences) {
        require(sequence.row == row && sequence.begin == index && kLengths.contains(sequence.past) &&
                    Range{std::min<int64_t>(record.fed, 1), record.fed - index + 1}.contains(sequence.fed),
                "a sequence's place is");
        if (sequence.outcome) {
            validateOutcome(*sequence.outcome, record);
            require(covers(sequence, sequence.outcome->choiceIndex.value_or(-1)), "the place of a choice is");
        }
        index += sequence.fed;
        if (index == record.fed) std::tie(row, index) = std::pair(row + 1, 0);
    }
    require(row == record.rows && index == 0, "the count of sequences is");
    if (record.pool) validatePool(*record.pool, record);
    for (const MaskRecord& mask : record.masks) {
        for (const KeyRead& read : mask.reads) validateRead(read, record);
        require(std::ranges::is_sorted(mask.reads, {}, &KeyRead::sequence), "a read's sequence is");
    }
    for (const IntArray* applied : {&record.appliedPositions, &record.keyPositions}) {
        require(applied->shape.empty() || applied->shape == Shape{record.rows, record.fed},
                "the positions applied are");
        for (const int64_t position : applied->values) require(kSigned.contains(position), "a position is");
    }
}

}  // namespace genscope
