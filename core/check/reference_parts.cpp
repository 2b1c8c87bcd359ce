#include "core/check/reference_parts.h"

#include <cmath>

#include "core/compare/operations.h"

namespace genscope {

std::map<const ReferenceGap*, Comparison> wrongParts(const TraceReader& trace, std::span<const ReferenceGap> gaps) {
    std::map<const ReferenceGap*, Comparison> wrong;
    for (const auto& [id, model] : trace.models()) {
        const std::vector<Stage> stages = stagesOf(model, model);
        std::vector<StageSample> samples;
        std::vector<const ReferenceGap*> owners;
        std::vector<float> floors;
        for (const ReferenceGap& gap : gaps) {
            if (gap.step >= std::ssize(trace.steps()) || trace.steps()[gap.step].model != id) continue;
            if (gap.rounding) raiseFloors(floors, stages, *gap.rounding, false);
            if (!gap.problem.empty()) continue;
            const StepOutline& step = trace.steps()[gap.step];
            const bool isDecoded = step.past > 0 || (step.isServed && gap.parts.size() == 1);
            for (const std::vector<float>& distances : gap.parts) {
                if (distances.size() != stages.size()) continue;
                samples.push_back({distances, gap.request.value_or(0) * step.rows + gap.row, 0, isDecoded});
                owners.push_back(&gap);
            }
        }
        // Without a measure of this model's rounding, a part that magnifies it would look wrong.
        if (floors.empty()) continue;
        const auto first = judgeStages(stages, samples, noiseOf(model.dtype, model.dtype), floors).first;
        if (!first || !stages[first->stage].isInLayer() || std::isinf(first->distance)) continue;
        const Stage& stage = stages[first->stage];
        for (const size_t sample : first->samples)
            wrong.try_emplace(owners[sample], Agreement::Differs, stage.layerInB, first->distance, first->limit,
                              stage.name);
    }
    return wrong;
}

void traceNonFinite(const TraceReader& trace, Verdict& verdict) {
    for (Finding& finding : verdict.findings) {
        if (finding.rule != "non-finite") continue;
        for (const OperationSlice& slice : trace.attachments<OperationSlice>({finding.step, finding.step + 1})) {
            const std::optional<OperationCause> found =
                slice.layer == finding.layer ? explainNonFinite(slice) : std::nullopt;
            if (!found) continue;
            finding.facts += " " + found->facts;
            if (finding.cause.empty() && !found->cause.empty())
                std::tie(finding.cause, finding.fix) = std::pair(found->cause, found->fix);
            if (!found->part.empty()) finding.part = found->part;
            finding.places.insert(finding.places.begin(), found->places.begin(), found->places.end());
            finding.quotesInput = true;  // it names the program's files, which redaction must drop
            break;
        }
    }
}

}  // namespace genscope
