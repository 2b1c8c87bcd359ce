#include "core/session/gguf_comparison.h"

#include <fmt/format.h>

#include "core/base/mapped_file.h"
#include "core/io/checkpoint.h"
#include "core/io/file_kind.h"
#include "core/session/gguf_reference.h"
#include "core/session/opening.h"
#include "core/target/gguf.h"

namespace genscope {

Compared compareGguf(const ComparisonRequest& request, const Progress& progress) {
    constexpr size_t kMostOthers = 4;
    Host& host = *request.host;
    const bool isFileSecond = isGguf(request.sides[1].text);
    const std::string& file = request.sides.at(isFileSecond ? 1 : 0).text;
    Path source = request.sides.at(isFileSecond ? 0 : 1).text;
    if (request.inputs)
        throw InputError(file,
                         "a GGUF file is compared without running it, so it takes no input. Record llama.cpp, "
                         "and give its trace to check --model");
    if (!isGguf(source)) Checkpoint::readConfig(host.settingsOf(source = host.modelFolder(source)));
    Conversion found = GgufReader{host, request.python}.compare(source, file, progress);
    Explanation told{.names = {request.sides[0].text, request.sides[1].text},
                     .differences = std::move(found.differences),
                     .notes = std::move(found.notes)};
    for (Difference& each : told.differences) {
        if (!isFileSecond) std::swap(each.a, each.b);
    }
    std::ranges::stable_partition(told.differences, &Difference::isFault);
    told.diff.whyNot = fmt::to_string(fmt::join(found.unjudged, ", and "));
    std::set<std::string> kinds;
    for (Finding& fault : found.faults) {
        const bool isNew = kinds.insert(fault.rule).second || fault.rule != "weight";
        if (told.cause && isNew && told.notes.size() < kMostOthers) told.notes.push_back("Also: " + fault.facts);
        if (!told.cause) told.cause.emplace(std::move(fault)).rule += "-mismatch";
    }
    return {std::move(told)};
}

std::optional<Compared> faultOfLlamaRun(const ComparisonRequest& request, const Progress& progress) {
    const auto& [checkpoint, recorded] = request.sides;
    if (checkpoint.kind != ComparedSide::Kind::Checkpoint || recorded.kind != ComparedSide::Kind::Trace ||
        request.host->isRemote())
        return std::nullopt;
    RunJudge run({openTrace(recorded.text)});
    const ModelInfo& model = run.members().first()->model();
    if (!model.isGguf || !isPresent(model.path)) return std::nullopt;
    GgufReference reference(run, {checkpoint.text, {}, request.python, request.trustsCode}, progress);
    run.setReference([&](const TraceReader& each) { return reference.measure(each); });
    Verdict verdict = run.verdict();
    reference.complete(run, verdict);
    const Finding* first = leadingFinding(verdict);
    if (first == nullptr || !isError(*first)) return std::nullopt;
    return Compared{{.names = {checkpoint.text, recorded.text}, .cause = *first}};
}

}  // namespace genscope
