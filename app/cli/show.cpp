#include <fmt/format.h>

#include "app/cli/check.h"
#include "app/cli/output.h"
#include "core/base/strings.h"
#include "core/check/checker.h"
#include "core/trace/codec.h"

namespace genscope::cli {
namespace {

using Table = std::vector<std::vector<std::string>>;

std::string tokenLabel(const TraceReader& trace, int64_t model, int64_t id) {
    if (id == kNoToken) return "-";
    const auto piece = trace.piece(model, id);
    return piece ? fmt::format("{} \"{}\"", id, *piece) : std::to_string(id);
}

void printSteps(const TraceReader& trace, std::span<const StepOutline> steps) {
    Table table{{"step", "past", "fed", "slots", "ms", "input", "chosen"}};
    for (const StepOutline& step : steps) {
        std::vector<std::string> chosen;
        for (const int64_t id : step.chosen) chosen.push_back(tokenLabel(trace, step.model, id));
        table.push_back({std::to_string(step.step), std::to_string(step.past), std::to_string(step.fed),
                         formatRuns(toRuns(step.slots)), fmt::format("{:.1f}", 1e3 * step.seconds), describeFed(step),
                         step.failed ? "failed" : fmt::format("{}", fmt::join(chosen, ", "))});
    }
    printTable(table);
}

std::string describeMemory(const ShardRecord& shard) {
    if (const auto& kv = shard.kv) {
        return fmt::format("{} KV {}, length {} → {}, wrote {}", kv->kind, formatShape(kv->shape), kv->lengthBefore,
                           kv->lengthAfter, formatRuns(kv->written));
    }
    return shard.state ? "state " + formatShape(shard.state->shape) : "";
}

void printDetails(const TraceReader& trace, const StepRecord& record) {
    Table inputs{{"input", "shape", "dtype", "device"}};
    for (const InputRecord& input : record.inputs)
        inputs.push_back({input.path, formatShape(input.shape), input.dtype, input.device});

    Table sequences{{"sequence", "request", "row", "past", "fed", "continues from"}};
    for (const SequenceRecord& each : record.sequences) {
        sequences.push_back({std::to_string(each.id), each.request ? std::to_string(*each.request) : "-",
                             std::to_string(each.row), std::to_string(each.past), std::to_string(each.fed),
                             each.parent ? fmt::format("sequence {}", *each.parent) : ""});
    }
    Table masks{{"mask", "row", "queries × keys", "first key", "the last query sees"}};
    for (const MaskRecord& mask : record.masks) {
        for (int64_t row = 0; row < mask.rows && mask.queries > 0; ++row) {
            masks.push_back({mask.kind, std::to_string(row), fmt::format("{} × {}", mask.queries, mask.keys),
                             std::to_string(mask.firstKey), formatRuns(runsOf(mask, row, mask.queries - 1))});
        }
    }
    Table layers{{"layer", "kind", "device", "cache"}};
    for (const LayerRecord& layer : record.layers) {
        for (const ShardRecord& shard : layer.shards) {
            layers.push_back({std::to_string(layer.layer), describeKind(trace.model(record.model).layers[layer.layer]),
                              shard.device, describeMemory(shard)});
        }
    }
    Table transfers{{"transfer", "layer", "from", "to", "size"}};
    for (const TransferRecord& sent : record.transfers) {
        transfers.push_back({sent.what, std::to_string(sent.layer), sent.source, sent.to, formatBytes(sent.bytes)});
    }
    Table likeliest{{"row", "next token", "logit", "probability"}};
    for (size_t row = 0; row < record.rowRecords.size(); ++row) {
        const TopK& top = record.rowRecords[row].top;
        for (size_t rank = 0; rank < top.ids.size(); ++rank) {
            likeliest.push_back({std::to_string(row), tokenLabel(trace, record.model, top.ids[rank]),
                                 fmt::format("{:.3f}", top.logits[rank]),
                                 fmt::format("{:.4f}", top.probabilities[rank])});
        }
    }
    for (const Table* table : {&sequences, &inputs, &masks, &layers, &transfers, &likeliest}) {
        if (table->size() == 1) continue;
        printLine("");
        printTable(*table);
    }
}

Json stepsAsJson(std::span<const StepOutline> steps) {
    Json list = Json::array();
    for (const StepOutline& step : steps) {
        list.push_back({{"step", step.step},
                        {"past", step.past},
                        {"fed", step.fed},
                        {"failed", step.failed},
                        {"chosen", step.chosen}});
    }
    return list;
}

}  // namespace

int show(const TraceArguments& arguments, std::optional<int64_t> step, bool json) {
    RunJudge run = openToCheck({arguments.trace}, arguments);
    const auto& whole = run.members().first();
    const auto shown =
        arguments.request ? std::make_shared<TraceReader>(whole->path(), whole->branch(), arguments.request) : whole;
    const TraceReader& trace = *shown;
    const auto record = step ? trace.record(*step) : nullptr;
    const auto steps = step ? std::span(static_cast<const StepOutline*>(record.get()), 1) : trace.steps().all();
    const Rows rows = chosenByRow(trace.steps().all());
    const PieceOf pieceOf = [&](int64_t id) { return trace.piece(0, id); };
    const Verdict ofRun = run.verdict();
    const Verdict verdict = arguments.request ? verdictOn(ofRun, {*arguments.request}) : ofRun;
    if (json) {
        Json object = verdictAsJson(verdict);
        object["verdict"] = nameOf(standingOf(ofRun));
        object.update(
            {{"rows", rowsAsJson(rows, pieceOf)}, {"steps", stepsAsJson(steps)}, {"branches", Json::array()}});
        for (const Branch& branch : trace.branches()) {
            object["branches"].push_back({{"id", branch.id},
                                          {"parent", orNull(branch.parent)},
                                          {"first_step", branch.firstStep},
                                          {"label", branch.label}});
        }
        object["requests"] = Json::array();
        for (const Request& request : trace.requests()) {
            Json fields = Json::parse(codec::encodeInline(request));
            fields.update({{"id", request.id}, {"step", request.step}});
            object["requests"].push_back(std::move(fields));
        }
        if (record) {
            object["details"] = Json::parse(codec::encodeInline(*record));
            object["steps"][0].update({{"ids", Json::parse(codec::encode(record->ids).json)},
                                       {"positions", Json::parse(codec::encode(record->positions).json)},
                                       {"slots", record->slots}});
        }
        printJson(object);
        return kClean;
    }
    printLine(trace.model().name + ": " + describeModel(trace.model()));
    for (const Branch& branch : trace.branches()) {
        if (branch.parent) printLine(describeBranch(branch));
    }
    if (std::ranges::any_of(trace.steps(), &StepOutline::isServed)) {
        printLine("These are an inference server's steps. To see the steps of one request, give --request N.");
    } else if (!record) {
        printRows(rows, pieceOf);
    }
    printLine("");
    printSteps(trace, steps);
    if (record) printDetails(trace, *record);
    if (!verdict.findings.empty() || verdict.complete == false) printLine("");
    printFindings(verdict);
    std::ranges::for_each(describeLost(verdict), printLine);
    return kClean;
}

}  // namespace genscope::cli
