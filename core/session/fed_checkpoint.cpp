#include "core/session/fed_checkpoint.h"

#include <numeric>
#include <set>

#include "core/base/scratch.h"
#include "core/compare/alignment.h"
#include "core/compare/explanation.h"
#include "core/io/weight_prints.h"
#include "core/target/python.h"

namespace genscope {
namespace {

/// Has the longest sequence computed once more, with the rounding of the llama.cpp that made the trace.
void addRoughPass(Command& command, const TraceReader& trace) {
    const auto lengthOfAll = [](const std::vector<Segment>& all) {
        return std::transform_reduce(all.begin(), all.end(), int64_t{0}, std::plus(), lengthOf);
    };
    command.sequences.push_back(std::ranges::max(command.sequences, {}, lengthOfAll));
    const std::vector<ModelContents> contents = trace.attachments<ModelContents>({0, 1});
    // A GPU adds up in half precision too.
    const auto isHost = [](const DeviceInfo& device) { return device.name == "CPU"; };
    const bool isCoarser = trace.model().dtype == "float16" && !std::ranges::all_of(trace.model().devices, isHost);
    command.roughness = {{"dtype", isCoarser ? "bfloat16" : trace.model().dtype},
                         {"config", contents.empty() ? Settings() : contents[0].config}};
}

/// How far the last step, which is that pass, lies from the exact one of its length.
Rounding roundingIn(const TraceReader& reference, bool isQuantised) {
    const auto rough = reference.record(reference.steps().back().step);
    const auto exact = reference.record(std::ranges::find(reference.steps(), rough->ids, &StepOutline::ids)->step);
    ReferenceGap worst;
    std::vector<std::vector<float>> parts;
    for (int64_t index = 0; index < rough->fed; ++index) {
        const Probes ours = probesAt(*rough, 0, index);
        const Probes due = probesAt(*exact, 0, index);
        widen(worst, distancesBetween(ours, due), index);
        parts.resize(std::min(ours.parts.size(), due.parts.size()));
        for (size_t part = 0; part < parts.size(); ++part)
            parts[part].push_back(distanceBetween(ours.parts[part], due.parts[part]));
    }
    // A quantised product is now and then far off at one position, in a layer that another draw would not pick.
    if (isQuantised && !worst.layers.empty()) std::ranges::fill(worst.layers, std::ranges::max(worst.layers));
    Rounding rounding{.layers = worst.layers, .logits = worst.logits};
    std::ranges::transform(parts, std::back_inserter(rounding.parts), medianOf);
    return rounding;
}

}  // namespace

Command feedingCommand(const HostPointer& host, const Path& folder, const TraceReader& trace, const std::string& python,
                       bool trustsCode, size_t mostSequences) {
    // A trace has logits only where a token was predicted, and a pass has them only at its end.
    constexpr size_t kShorterPasses = 6;
    Checkpoint::readConfig(host->settingsOf(folder));
    Command command{.text = folder,
                    .python = findPython(*host, python, {"torch", "transformers", "numpy"}),
                    .checkpoint = host->find(folder).path,
                    .trustsCode = trustsCode,
                    .host = host};
    const Points points(trace, 0, {});
    std::set<int64_t> last;
    for (const Point& point : points.all()) {
        if (points.after(point) == nullptr) last.insert(point.node);
    }
    std::vector<int64_t> ends(last.begin(), last.end());
    std::ranges::stable_sort(ends, std::greater(), [&](int64_t node) { return points.tree().nodes()[node].position; });
    ends.resize(std::min(ends.size(), mostSequences));
    if (ends.empty()) throw InputError(trace.path(), "it has no sequence that was recorded from its start");
    const std::vector<int64_t> longest = points.tree().pathTo(ends[0]);
    std::set<int64_t> shorter;
    for (const Point& point : points.all()) {
        const auto position = static_cast<size_t>(points.nodeOf(point).position);
        const bool isOnIt = position + 1 < longest.size() && longest[position] == point.node;
        if (isOnIt && point.index + 1 == trace.steps()[point.step].fed && shorter.size() < kShorterPasses)
            shorter.insert(point.node);
    }
    const auto add = [&](int64_t end) {
        command.sequences.push_back(points.tree().segmentsOf(points.tree().pathTo(end)));
    };
    std::ranges::for_each(shorter, add);
    std::ranges::for_each(ends, add);
    return command;
}

std::vector<ReferenceGap> measureInPython(const HostPointer& host, const TraceReader& trace, const Path& folder,
                                          const std::string& python, bool trustsCode, const Progress& progress) {
    if (trace.model().hasEncoder)
        throw InputError(trace.path(),
                         "its model has an encoder, whose input the trace does not hold. Record it with --verify");
    const ScratchFolder scratch;
    const Path path = scratch.path() / "reference.gstrace";
    Command command = feedingCommand(host, folder, trace, python, trustsCode, SIZE_MAX);
    if (trace.model().isGguf) addRoughPass(command, trace);
    runCommand(command, path, {}, progress);
    const TraceReader reference(path);
    const ModelInfo& model = trace.model();
    if (reference.model().width != model.width || reference.model().layers.size() != model.layers.size())
        throw InputError(folder,
                         "its width or its number of layers is not that of the model in " + trace.path().string());
    const Points ours(trace, 0, progress, false);
    const Points theirs(reference, 0, progress);
    std::map<std::uint64_t, const Point*> passes;  // a pass that ends at a position has its logits too
    for (const Point& point : theirs.all()) {
        if (model.isGguf && point.step == reference.steps().back().step) break;
        const Point*& known = passes[theirs.nodeOf(point).hash];
        if (known == nullptr || point.index + 1 == reference.steps()[point.step].fed) known = &point;
    }
    const auto stages = model.dtype == "float32" ? std::vector<Stage>() : stagesOf(model, model);
    std::map<std::pair<int64_t, int64_t>, ReferenceGap> gaps;  // by step and sequence
    for (const Point& point : ours.all()) {
        const auto twin = passes.find(ours.nodeOf(point).hash);
        const auto step = trace.record(point.step);
        if (twin == passes.end() || step->failed) continue;
        const auto pass = reference.record(twin->second->step);
        const SequenceRecord& sequence = step->sequenceAt(point.row, point.index);
        const ReferenceGap fresh{.step = point.step, .row = point.row, .request = sequence.request};
        ReferenceGap& gap = gaps.try_emplace({point.step, &sequence - step->sequences.data()}, fresh).first->second;
        const Probes own = probesAt(*step, point.row, point.index);
        Probes due = probesAt(*pass, 0, twin->second->index);
        if (due.parts.size() != own.parts.size()) due.parts.clear();
        widen(gap, distancesBetween(own, due), point.index);
        if (!stages.empty()) gap.parts.push_back(distancesAt(stages, own, due));
    }
    std::vector<ReferenceGap> ordered;
    for (auto& [place, gap] : gaps) {
        if (gap.layers.empty() && !gap.logits)
            gap.problem = "neither a layer's output nor the logits could be compared";
        ordered.push_back(std::move(gap));
    }
    // The pass is in float32, so only the recording or a rough pass can have measured what its own dtype does.
    const std::vector<Rounding> roundings =
        model.isGguf ? std::vector{roundingIn(reference, model.dtype == "int8")} : trace.attachments<Rounding>();
    for (size_t index = 0; index < std::min(roundings.size(), ordered.size()); ++index)
        ordered[index].rounding = roundings[index];
    return ordered;
}

void blameLoadedWeights(const TraceReader& trace, const Path& folder, Verdict& verdict) {
    const auto mismatch = std::ranges::find(verdict.findings, "reference-mismatch", &Finding::rule);
    const std::vector<ModelContents> contents = trace.attachments<ModelContents>();
    if (mismatch == verdict.findings.end() || contents.empty() || mismatch->layer >= std::ssize(trace.model().layers))
        return;
    const WeightComparison weights = compareWeights(StoredWeights(folder).fingerprints({}), contents[0].weights);
    const Stage stage{mismatch->layer ? Stage::Kind::Layer : Stage::Kind::Logits, mismatch->part, 0,
                      mismatch->layer.value_or(0)};
    const WeightDifference* wrong = weightBehind(weights, trace.model(), stage);
    if (wrong == nullptr || !wrong->hasSameName) return;
    mismatch->cause = "The program's " + wrong->name + " " + describeHow(*wrong, "the checkpoint's") + ".";
    mismatch->fix = adviceOn(*wrong);
    mismatch->part = moduleOf(*wrong);
}

}  // namespace genscope
