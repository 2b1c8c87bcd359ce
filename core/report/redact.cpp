#include "core/report/redact.h"

#include <algorithm>
#include <cctype>

#include <fmt/format.h>

#include "core/base/strings.h"
#include "core/trace/writer.h"

namespace genscope {
namespace {

/// Our own errors speak only of shapes and devices, bar one. Python's can quote anything, so only their class is kept.
std::string redactedError(const std::string& message, const SessionInfo& session) {
    if (session.writer == "genscope") return message.starts_with("token") ? "a token is out of range" : message;
    const auto end =
        std::ranges::find_if_not(message, [](unsigned char c) { return std::isalnum(c) != 0 || c == '_'; });
    const std::string name(message.begin(), end);
    const bool isClass = name.ends_with("Error") || name.ends_with("Exception") || name.ends_with("Interrupt");
    return (isClass ? name : "an exception") + " (its text is redacted)";
}

SessionInfo redactedSession(const SessionInfo& session) {
    SessionInfo kept{.writer = session.writer,
                     .versions = session.versions,
                     .load = session.load,
                     .run = session.run,
                     .redacted = true,
                     .rank = session.rank};
    kept.run.sampling.seed = 0;
    return kept;
}

ModelInfo redactedModel(ModelInfo model) {
    // A folder's name is part of a local path. A name from the Hub is known by its folder in the cache, and is public.
    std::string cached = "models--" + model.name;
    if (const size_t slash = cached.find('/'); slash != std::string::npos) cached.replace(slash, 1, "--");
    const bool isPublic = model.name == "built-in demo" || model.path.find("/" + cached + "/") != std::string::npos;
    if (!isPublic) model.name = model.family;
    model.path.clear();
    model.notes.clear();
    return model;
}

ShardRecord redactedShard(const ShardRecord& shard) {
    ShardRecord kept{shard.device, shard.inputs, shard.kv};
    if (const auto& state = shard.state) {
        kept.state = StateRecord{.dtype = state->dtype,
                                 .shape = state->shape,
                                 .convolutionShape = state->convolutionShape,
                                 .length = state->length,
                                 .padding = state->padding,
                                 .bytes = state->bytes};
    }
    return kept;
}

StepRecord redactedStep(const StepRecord& step, const SessionInfo& session) {
    StepRecord kept;
    static_cast<StepOutline&>(kept) = {.step = step.step,
                                       .model = step.model,
                                       .cache = step.cache,
                                       .rows = step.rows,
                                       .past = step.past,
                                       .fed = step.fed,
                                       .failed = step.failed,
                                       .seconds = step.seconds,
                                       .origins = step.origins,
                                       .positions = step.positions,
                                       .slots = step.slots,
                                       .chosen = std::vector<int64_t>(step.rows, kNoToken)};
    kept.fault = step.fault;
    for (const std::string& edit : step.edits) kept.edits.push_back(edit.starts_with("choose") ? "choose" : edit);
    kept.restarted = step.restarted;
    for (SequenceRecord sequence : step.sequences) {
        sequence.outcome.reset();
        kept.sequences.push_back(std::move(sequence));
    }
    kept.appliedPositions = step.appliedPositions;
    kept.keyPositions = step.keyPositions;
    kept.masks = step.masks;
    for (MaskRecord& mask : kept.masks) {
        for (KeyRead& read : mask.reads) read.drift = 0;
    }
    kept.transfers = step.transfers;
    for (const InputRecord& input : step.inputs) {
        kept.inputs.push_back({input.path, input.shape, input.dtype, input.device, input.bytes});
    }
    for (const LayerRecord& layer : step.layers) {
        LayerRecord& copy = kept.layers.emplace_back(LayerRecord{.layer = layer.layer, .mask = layer.mask});
        std::ranges::transform(layer.shards, std::back_inserter(copy.shards), redactedShard);
    }
    if (step.error) kept.error = StepError{redactedError(step.error->message, session), step.error->layer};
    return kept;
}

Finding redactedFinding(Finding finding, const TraceReader& trace) {
    finding.source.clear();
    const auto& error = trace.record(finding.step)->error;
    if (finding.rule == "step-failed" && error) {
        finding.message =
            fmt::format("Step {} failed: {}", finding.step, redactedError(error->message, trace.session()));
    }
    // These two quote a measurement of the input.
    if (finding.rule == "embedding-scale") {
        finding.message =
            fmt::format("Step {} fed an embedding row far longer or shorter than the model's own.", finding.step);
    }
    if (finding.rule == "reference-mismatch") {
        finding.message =
            fmt::format("Step {} parts from a cache-free forward pass over the same sequence.", finding.step);
    }
    return finding;
}

}  // namespace

void writeRedacted(const TraceReader& trace, const Verdict& verdict, const Path& target, const Progress& progress) {
    TraceWriter writer(target, redactedSession(trace.session()), redactedModel(trace.model()));
    for (const auto& [id, model] : trace.models()) {
        if (id != 0) writer.addModel(id, redactedModel(model));
    }
    for (const StepOutline& step : trace.steps()) {
        report(progress, static_cast<double>(step.step), static_cast<double>(trace.steps().size()));
        writer.write(redactedStep(*trace.recordOrStandIn(step.step), trace.session()));
    }
    Verdict stored{.complete = verdict.complete};
    if (!verdict.remarks.empty())
        stored.remarks = {fmt::format("{} on what could not be read, left out by redaction",
                                      countOf(std::ssize(verdict.remarks), "remark"))};
    for (const Finding& finding : verdict.findings) stored.findings.push_back(redactedFinding(finding, trace));
    for (const auto& entry : verdict.unchecked) stored.unchecked[entry.first] = "it could not judge before redaction";
    writer.attach(StepOutline{}, stored);
}

}  // namespace genscope
