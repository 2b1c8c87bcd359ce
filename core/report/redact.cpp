#include "core/report/redact.h"

#include <algorithm>
#include <cctype>

#include <fmt/format.h>

#include "core/base/strings.h"
#include "core/check/rule.h"
#include "core/report/public_names.h"
#include "core/trace/describe.h"
#include "core/trace/writer.h"

namespace genscope {
namespace {

/// Our own errors speak only of shapes and devices, bar one. Python's can quote anything, so only their class is kept.
std::string redactedError(const std::string& message, const SessionInfo& session) {
    if (session.writer == "genscope") return message.starts_with("token") ? "a token is out of range" : message;
    const auto end =
        std::ranges::find_if_not(message, [](unsigned char c) { return std::isalnum(c) != 0 || c == '_'; });
    const std::string name(message.begin(), end);
    return (isPublicException(name) ? name : "an exception") + " (its text is redacted)";
}

SessionInfo redactedSession(const SessionInfo& session) {
    SessionInfo kept{.writer = session.writer,
                     .versions = session.versions,
                     .load = session.load,
                     .run = session.run,
                     .redacted = true,
                     .rank = session.rank,
                     .keeps = session.keeps};
    kept.run.sampling.seed = 0;
    kept.run.sampling.limits = {};
    kept.load.tpPlan.clear();
    for (auto& entry : kept.versions) entry.second = publicVersion(entry.second);
    return kept;
}

std::string redactedKind(const std::string& mask) {
    return isPublicMask(mask) ? mask : "other";
}

std::string redactedInput(const std::string& path) {
    return isPublicInput(path) ? path : "an input";
}

ModelInfo redactedModel(const ModelInfo& model) {
    // Even a name from the Hub may be a private repository's.
    const std::string family = isPublicFamily(model.family) ? model.family : "decoder";
    ModelInfo kept{.name = model.name == "built-in demo" ? model.name : family,
                   .family = family,
                   .dtype = model.dtype,
                   .positions = model.positions,
                   .positionAxes = model.positionAxes,
                   .width = model.width,
                   .vocabulary = model.vocabulary,
                   .context = model.context,
                   .parameters = model.parameters,
                   .devices = model.devices,
                   .embeddingWeights = model.embeddingWeights,
                   .headWeights = model.headWeights,
                   .hasEncoder = model.hasEncoder};
    for (const LayerInfo& layer : model.layers) {
        kept.layers.push_back({fmt::format("layers.{}", kept.layers.size()), redactedKind(layer.mask), layer.window,
                               layer.blocks, layer.weights, layer.mayHaveWindow, layer.chunk});
        for (ModuleInfo& block : kept.layers.back().blocks) block.name = block.kind;
    }
    return kept;
}

MaskRecord redactedMask(const MaskRecord& mask) {
    MaskRecord kept{redactedKind(mask.kind), mask.rows, mask.queries, mask.keys,
                    mask.firstKey,           mask.runs, mask.implied};
    for (const KeyRead& read : mask.reads)
        kept.reads.push_back({read.sequence, read.written, read.lost, read.rotated, read.altered, 0, read.strays});
    return kept;
}

/// Its lengths, and what kinds of thing came with it.
Request redactedRequest(const Request& request) {
    Request kept{
        .id = request.id, .step = request.step, .inferred = request.inferred, .maxNewTokens = request.maxNewTokens};
    for (const Prompt& prompt : request.prompts)
        kept.prompts.push_back({std::vector<int64_t>(prompt.ids.size(), kNoToken), {}, prompt.padding, prompt.past});
    for (const RequestAttachment& attachment : request.attachments)
        kept.attachments.push_back({.name = attachment.kind, .shape = attachment.shape, .kind = attachment.kind});
    return kept;
}

ShardRecord redactedShard(const ShardRecord& shard) {
    ShardRecord kept{shard.device, shard.inputs, shard.kv};
    if (const auto& state = shard.state) {
        kept.state = StateRecord{.dtype = state->dtype,
                                 .shape = state->shape,
                                 .convShape = state->convShape,
                                 .length = state->length,
                                 .padding = state->padding,
                                 .bytes = state->bytes,
                                 .dropped = state->dropped};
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
    for (const std::string& edit : step.edits) {
        const bool isPrivate = edit.starts_with("choose") || edit.find("part=") != std::string::npos;
        kept.edits.push_back(isPrivate ? edit.substr(0, edit.find_first_of(" ,")) : edit);
    }
    kept.restarted = step.restarted;
    for (const SequenceRecord& fed : step.sequences)
        kept.sequences.push_back(
            {fed.id, fed.parent, fed.request, fed.row, fed.begin, fed.fed, fed.past, fed.guessed, fed.overwrites});
    kept.appliedPositions = step.appliedPositions;
    kept.keyPositions = step.keyPositions;
    std::ranges::transform(step.masks, std::back_inserter(kept.masks), redactedMask);
    for (const SourceRecord& source : step.sources) kept.sources.push_back({source.length, source.padding});
    for (const CrossRead& read : step.cross) kept.cross.push_back({read.layers, redactedMask(read.mask), read.stale});
    kept.transfers = step.transfers;
    for (TransferRecord& sent : kept.transfers)
        sent.what = session.writer == "genscope" ? sent.what : redactedInput(sent.what);
    for (const InputRecord& input : step.inputs) {
        kept.inputs.push_back({session.writer == "genscope" ? input.path : redactedInput(input.path), input.shape,
                               input.dtype, input.device, input.bytes});
    }
    for (const LayerRecord& layer : step.layers) {
        LayerRecord& copy = kept.layers.emplace_back(LayerRecord{.layer = layer.layer, .mask = layer.mask});
        std::ranges::transform(layer.shards, std::back_inserter(copy.shards), redactedShard);
    }
    if (step.error) kept.error = StepError{redactedError(step.error->message, session), step.error->layer};
    return kept;
}

bool namesPrivateInput(const Finding& finding, const TraceReader& trace) {
    if (!trace.steps().numbers().contains(finding.step) || trace.session().writer == "genscope") return false;
    const auto step = trace.recordOrStandIn(finding.step);
    const auto isNamed = [&](const std::string& name) { return messageOf(finding).find(name) != std::string::npos; };
    return std::ranges::any_of(step->inputs,
                               [&](const auto& each) { return !isPublicInput(each.path) && isNamed(each.path); }) ||
           std::ranges::any_of(step->masks,
                               [&](const auto& each) { return !isPublicMask(each.kind) && isNamed(each.kind); });
}

bool keepsItsWords(const Finding& finding, const TraceReader& trace) {
    const Rule* rule = findRule(finding.rule);
    return !finding.quotesInput && rule != nullptr && rule->isSafeWhenRedacted && !namesPrivateInput(finding, trace);
}

std::string redactedFacts(const Finding& finding, const TraceReader& trace) {
    const Rule* rule = findRule(finding.rule);
    if (finding.rule == "step-failed" && finding.step < std::ssize(trace.steps())) {
        if (const auto error = trace.recordOrStandIn(finding.step)->error)
            return fmt::format("Step {} failed: {}", finding.step, redactedError(error->message, trace.session()));
    }
    return fmt::format("Step {} breaks the rule that {}. The details are redacted.", finding.step,
                       rule != nullptr ? rule->holdsWhen : "is named");
}

Finding redactedFinding(const Finding& finding, const TraceReader& trace) {
    const bool isKept = keepsItsWords(finding, trace);
    return {.rule = finding.rule,
            .severity = finding.severity,
            .step = finding.step,
            .lastStep = finding.lastStep,
            .layer = finding.layer,
            .row = finding.row,
            .facts = isKept ? finding.facts : redactedFacts(finding, trace),
            .cause = isKept ? finding.cause : "",
            .fix = isKept ? finding.fix : "",
            .follows = finding.follows,
            .request = finding.request,
            .rank = finding.rank};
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
    for (const Request& request : trace.requests()) writer.addRequest(0, redactedRequest(request));
    Verdict stored{.complete = verdict.complete, .reference = verdict.reference, .heard = verdict.heard};
    if (verdict.complete == false)
        markIncomplete(stored, "part of the run was not checked, for a reason that is redacted");
    if (!verdict.remarks.empty())
        stored.remarks = {fmt::format("{} about what could not be read, removed by redaction",
                                      countOf(std::ssize(verdict.remarks), "remark"))};
    for (const Finding& finding : verdict.findings) stored.findings.push_back(redactedFinding(finding, trace));
    for (const auto& entry : verdict.unchecked)
        stored.unchecked[entry.first] = "it could not be checked, for a reason that is redacted";
    writer.attach(StepOutline{.step = trace.steps().first()}, stored);
}

}  // namespace genscope
