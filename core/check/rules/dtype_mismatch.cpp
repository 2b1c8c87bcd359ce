#include <algorithm>

#include <fmt/format.h>

#include "core/base/dtype.h"
#include "core/check/rule.h"

namespace genscope::rules {
namespace {

/// Models mix types on purpose (a float32 residual, autocast), so a type is wrong only if something choked on one.
bool complainsOfType(const StepError& error) {
    static const std::vector<std::string> words{"dtype", "scalar type", "ScalarType", " type", "BFloat16", "Half"};
    return std::ranges::any_of(words, [&](const auto& word) { return error.message.find(word) != std::string::npos; });
}

/// Empty if the tensor's own type will do.
std::string dueType(const InputRecord& input, const ModelInfo& model) {
    const auto dtype = dtypeNamed(input.dtype);
    if (!dtype) return "";
    if (input.path == input::kIds || input.path == input::kPositions || input.path == input::kSlots) {
        return *dtype == DType::Int64 || *dtype == DType::Int32 ? "" : "int64";
    }
    if (input.path.starts_with(input::kMask) && input.shape.size() == 4 && !isFloat(*dtype)) {
        return *dtype == DType::Bool ? "" : "bool";
    }
    const bool isPaddingMask = input.path == input::kMask && input.shape.size() == 2;
    return isFloat(*dtype) && input.dtype != model.dtype && !isPaddingMask ? model.dtype : "";
}

Observation observe(const StepRecord& step, const std::string& what, const std::string& given, const std::string& due) {
    const auto& layer = step.error.value().layer;
    return {.facts = fmt::format("At step {}, {} has dtype {}, but {} needs {}.", step.step, what, given,
                                 layer ? fmt::format("layer {}", *layer) : "the model", due),
            .fix = fmt::format("Convert it with .to(torch.{}).", due),
            .layer = layer,
            .marks = {{.expected = due, .seen = given}}};
}

Outcome judgeDtypeMismatch(const Evidence& seen) {
    const StepRecord& step = seen.step;
    if (!step.error || !complainsOfType(*step.error)) return {};
    // The caller's own inputs come first in the list, and are the likeliest cause.
    for (const InputRecord& input : step.inputs) {
        const std::string due = dueType(input, seen.model);
        if (!due.empty()) return observe(step, input.path, input.dtype, due);
    }
    for (const LayerRecord& layer : step.layers) {
        for (const ShardRecord& shard : layer.shards) {
            if (!seen.failedIn(layer.layer) || !shard.kv || shard.kv->dtype == seen.model.dtype) continue;
            return observe(step, "the KV cache", shard.kv->dtype, seen.model.dtype);
        }
    }
    return {};
}

}  // namespace

Rule dtypeMismatch() {
    return {.name = "dtype-mismatch",
            .holdsWhen = "every tensor that reaches a layer has a dtype that the layer accepts",
            .view = RuleView::Inputs,
            .check = judgeDtypeMismatch,
            .isSafeWhenRedacted = true};
}

}  // namespace genscope::rules
