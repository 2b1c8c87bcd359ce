#include "core/session/gguf_reference.h"

#include <fmt/format.h>

#include "core/base/mapped_file.h"
#include "core/base/scratch.h"
#include "core/compare/alignment.h"
#include "core/compare/nodes.h"
#include "core/io/checkpoint.h"
#include "core/io/file_kind.h"
#include "core/session/fed_checkpoint.h"
#include "core/trace/held_tensor.h"

namespace genscope {
namespace {

constexpr const char* kConversionRule = "conversion";

Settings configOf(const TraceReader& trace) {
    const std::vector<ModelContents> contents = trace.attachments<ModelContents>({0, 1});
    return contents.empty() ? Settings() : contents[0].config;
}

/// "keys as q4_0 and values as f16", if either has under eight bits.
std::string coarseCacheOf(const TraceReader& trace) {
    Settings config = configOf(trace);
    const std::array types{config["used.cache_type_k"], config["used.cache_type_v"]};
    const auto isCoarse = [](const std::string& type) { return type.find_first_of("45") != std::string::npos; };
    std::string text = fmt::format("keys as {} and values as {}", types[0], types[1]);
    std::erase(text, '"');
    return std::ranges::any_of(types, isCoarse) ? text : "";
}

/// The rough pass has shown how far such a cache moves this model, and so excuses what the user wants to hear of.
void tellOfCoarseCache(const TraceReader& trace, std::span<const ReferenceGap> gaps, Verdict& verdict) {
    constexpr float kRuinous = 0.3F;  // sound quantisation of the weights moves SmolLM2's logits by 22%
    const std::string cache = coarseCacheOf(trace);
    if (cache.empty() || gaps.empty() || !gaps[0].rounding) return;
    const ReferenceGap& worst = *std::ranges::max_element(gaps, {}, &ReferenceGap::logits);
    const std::string facts =
        fmt::format("The KV cache stores {}, and the logits are up to {} from those of an exact pass.", cache,
                    formatDistance(worst.logits.value_or(0)));
    if (!(worst.logits > kRuinous) || peakOf(gaps[0].rounding->layers) < kRuinous)
        return verdict.notes.push_back(facts + " A smaller fault cannot be seen.");
    Observation seen{facts,
                     "Rounding the reference's cache in the same way moves it about as far, so this model does not "
                     "bear such a cache.",
                     "Leave out --cache-type-k and --cache-type-v, or use q8_0."};
    for (Finding& finding : verdict.findings)
        finding.follows = finding.rule == "reference-mismatch" ? finding.rule : finding.follows;
    Finding finding = findingOf("reference-mismatch", std::move(seen), *trace.record(gaps[0].step), trace.model());
    finding.lastStep = gaps.back().step;
    verdict.findings.insert(verdict.findings.begin(), std::move(finding));
}

/// A flag such as --rope-freq-base overrides the file.
void blameOverride(const TraceReader& trace, Finding& mismatch) {
    const Settings config = configOf(trace);
    const auto numberAt = [&](const std::string& key, double usual) {
        return config.contains(key) ? std::strtod(config.at(key).c_str(), nullptr) : usual;
    };
    const std::string& family = trace.model().family;
    const double base = numberAt(family + ".rope.freq_base", 10000);
    const double scale = 1 / numberAt(family + ".rope.scaling.factor", 1);
    for (const auto& [what, stored, flag] :
         {std::tuple("base", base, "--rope-freq-base"), {"scale", scale, "--rope-scale"}}) {
        const double used = numberAt(std::string("used.rope_freq_") + what, stored);
        if (std::abs(used / stored - 1) < 1e-4) continue;
        mismatch.cause = fmt::format("llama.cpp ran with a RoPE frequency {} of {:.7g}, but the file asks for {:.7g}.",
                                     what, used, stored);
        mismatch.fix = fmt::format("Leave out {}, or whatever setting of the program's stands for it.", flag);
    }
}

}  // namespace

GgufReference::GgufReference(const RunJudge& run, Source source, Progress progress)
    : source_(std::move(source)), progress_(std::move(progress)) {
    const TraceReader& trace = *run.members().first();
    const Path file = source_.file.empty() ? Path(trace.model().path) : source_.file;
    if (!isPresent(file))
        throw InputError(file.empty() ? trace.path() : file,
                         "the GGUF file that ran is not there. Name it with --gguf");
    digest_ = sampleDigestOf(file);
    if (digest_ != trace.model().weightsDigest && !trace.model().weightsDigest.empty())
        throw InputError(
            file, "it is not the file that ran, or has changed since. Name that one with --gguf, or record again");
    GgufReader reader(*thisMachine(), source_.python);
    const Path checkpoint = isGguf(source_.model) ? Path() : thisMachine()->modelFolder(source_.model);
    if (!checkpoint.empty()) Checkpoint::readConfig(checkpoint);
    std::error_code ignored;
    if (std::filesystem::equivalent(source_.model, file, ignored)) {
        conversion_.unjudged = {"--model names the file itself, and not its checkpoint"};
    } else {
        conversion_ = reader.compare(checkpoint.empty() ? Path(source_.model) : checkpoint, file, progress_);
    }
    try {
        folder_ = reader.unpack(file, checkpoint, progress_);
    } catch (const InputError& error) {
        if (conversion_.faults.empty()) throw;
        obstacle_ = error.cause();
    }
}

std::vector<ReferenceGap> GgufReference::measure(const TraceReader& trace) {
    const bool isOther = !trace.model().weightsDigest.empty() && trace.model().weightsDigest != digest_;
    if (isOther || folder_.empty())
        return {{.problem = isOther ? trace.model().name + " is another model" : obstacle_}};
    return gaps_[trace.path()] =
               measureInPython(thisMachine(), trace, folder_, source_.python, source_.trustsCode, progress_);
}

void GgufReference::explain(const TraceReader& trace, Finding& mismatch) const {
    blameOverride(trace, mismatch);
    std::optional<OperationSlice> slice;
    float distance = 0;
    for (OperationSlice& each : trace.attachments<OperationSlice>({mismatch.step, mismatch.lastStep + 1})) {
        const std::vector<ReferenceGap>& gaps = gaps_.at(trace.path());
        const auto gap = std::ranges::find(gaps, each.step, &ReferenceGap::step);
        if (each.layer != mismatch.layer || gap == gaps.end() || each.layer >= std::ssize(gap->layers) ||
            gap->layers[each.layer] <= distance)
            continue;
        distance = gap->layers[each.layer];
        slice = std::move(each);
    }
    const Points points(trace, 0, progress_, false);
    const auto point = std::ranges::find_if(points.all(), [&](const Point& each) {
        return slice && each.step == slice->step && each.index == slice->index;
    });
    if (point == points.all().end()) {
        if (mismatch.cause.empty())
            mismatch.fix =
                "To find the node, give the checkpoint and then the command to genscope-cli diff, each with --run.";
        return;
    }
    Command command = feedingCommand(thisMachine(), folder_, trace, source_.python, source_.trustsCode, 1);
    command.sequences = {points.tree().segmentsOf(points.tree().pathTo(point->node))};
    const ScratchFolder scratch;
    const Path path = scratch.path() / "operations.gstrace";
    runCommand(command, path, {.focus = OperationSlice{0, "layer", slice->layer, 0, points.nodeOf(*point).position}},
               progress_);
    const std::vector<OperationSlice> theirs = TraceReader(path).attachments<OperationSlice>();
    const float noise = noiseOf(trace.model().dtype, "float32");
    const auto found = theirs.empty()
                           ? std::nullopt
                           : explainNodes(theirs[0], *slice, {std::clamp(distance / 8, 2 * noise, 6 * noise), noise});
    if (!found) return;
    mismatch.facts += " " + found->facts;
    if (mismatch.cause.empty()) mismatch.fix = "Try another build or backend, or flags that avoid that node.";
}

void GgufReference::complete(const RunJudge& run, Verdict& verdict) const {
    const TraceReader& trace = *run.members().first();
    const bool hasWrongSetting = std::ranges::count(conversion_.faults, "config", &Finding::rule) > 0;
    if (!hasWrongSetting && gaps_.contains(trace.path())) tellOfCoarseCache(trace, gaps_.at(trace.path()), verdict);
    for (bool isFirst = true; Finding & finding : verdict.findings) {
        if (finding.rule != "reference-mismatch" || !finding.follows.empty()) continue;
        if (hasWrongSetting) finding.follows = kConversionRule;
        if (!hasWrongSetting && finding.layer && std::exchange(isFirst, false)) explain(*run.traceOf(finding), finding);
    }
    std::vector<Finding> faults;
    for (Finding fault : conversion_.faults) {
        // The first wrong tensor speaks for the others.
        if (fault.rule == "weight" && !faults.empty()) continue;
        fault.rule = kConversionRule;
        fault.step = fault.lastStep = trace.steps().first();
        if (fault.layer >= std::ssize(trace.model().layers)) fault.layer.reset();
        faults.push_back(std::move(fault));
    }
    verdict.findings.insert(verdict.findings.begin(), faults.begin(), faults.end());
    verdict.unchecked.erase(kConversionRule);
    if (faults.empty() && !conversion_.unjudged.empty()) verdict.unchecked[kConversionRule] = conversion_.unjudged[0];
    std::ranges::copy(conversion_.notes, std::back_inserter(verdict.notes));
}

}  // namespace genscope
