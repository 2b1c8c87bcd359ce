#include "core/compare/operation_words.h"

#include <algorithm>
#include <cmath>

#include <fmt/format.h>

#include "core/base/error.h"

namespace genscope {

std::string describeLine(const SourcePlace& place) {
    return fmt::format("{}:{}, in {}", Path(place.file).filename().string(), place.line, place.function);
}

std::string describeOperation(const Operation& operation) {
    const std::string name = operation.name == "getitem"   ? "an index"
                             : operation.name == "setitem" ? "an assignment"
                             : operation.name.empty()      ? "code that genscope cannot see"
                                                           : "`" + operation.name + "`";
    return operation.places.empty() ? name : fmt::format("{} ({})", name, describeLine(operation.places[0]));
}

std::string describeResult(const Frontier& run, Frontier::Index index) {
    const Operation& made = run[run.movesBehind(index).back()];
    if (made.name.empty()) return "the residual stream so far";
    const bool isOfLeaf = !made.module.empty() && run.weightOf(run.movesBehind(index).back());
    return isOfLeaf ? "the output of " + made.module
                    : "the result of " + describeOperation(made) + (made.module.empty() ? "" : " of " + made.module);
}

std::vector<double> numbersOf(const Operation& operation) {
    std::vector<double> numbers;
    for (const std::string& scalar : operation.scalars) {
        const std::string text = scalar.substr(scalar.find('=') + 1);
        char* end = nullptr;
        const double number = std::strtod(text.c_str(), &end);
        if (!text.empty() && *end == '\0') numbers.push_back(number);
    }
    return numbers;
}

std::string formatNumber(double value) {
    constexpr double kLargestWhole = 1e12;
    const bool isWhole = value == std::round(value) && std::abs(value) < kLargestWhole;
    return isWhole ? fmt::format("{:.0f}", value) : fmt::format("{:.4g}", value);
}

void addPlaces(OperationCause& cause, const Operation& operation) {
    for (const SourcePlace& place : operation.places) {
        if (std::ranges::count(cause.places, place) == 0) cause.places.push_back(place);
    }
}

OperationCause causeAt(const Operation& operation, std::string facts, std::string cause, std::string fix) {
    return {std::move(facts), std::move(cause), std::move(fix), operation.module, operation.places};
}

std::optional<OperationCause> explainNonFinite(const OperationSlice& slice) {
    constexpr float kLargestHalf = 65504;
    const auto first = std::ranges::find_if(slice.operations, &Operation::makesNonFinite);
    if (first == slice.operations.end()) return std::nullopt;
    const std::string where = first->module.empty() ? "" : " of " + first->module;
    if (first->dtype == "float16" && first->peak > kLargestHalf && std::isfinite(*first->peak)) {
        return causeAt(
            *first, fmt::format("{}{} gives an infinity from finite numbers.", describeOperation(*first), where),
            fmt::format("It overflows float16: its result reaches {:.0f} in float32, and float16 ends at 65504.",
                        *first->peak),
            "Compute it in float32, or use bfloat16.");
    }
    const bool isNan = std::ranges::any_of(first->values.values, [](float value) { return std::isnan(value); });
    const auto isBad = [&](int64_t input) {
        return !slice.operations[input].weight.empty() && slice.operations[input].values.values.empty();
    };
    const auto weight = std::ranges::find_if(first->inputs, isBad);
    return causeAt(*first, fmt::format("{}{} is the first operation to give {}{}.", describeOperation(*first), where,
                                       isNan ? "a NaN" : "an infinity",
                                       weight == first->inputs.end() ? ", and its operands are finite"
                                                                     : ". Its input is finite, and its weight is " +
                                                                           slice.operations[*weight].weight));
}

}  // namespace genscope
