#include <algorithm>
#include <cmath>
#include <regex>

#include <fmt/format.h>

#include "core/check/rule.h"
#include "core/compare/passes.h"

namespace genscope::rules {
namespace {

std::string describeWitness(const Testimony& told) {
    if (told.witness == kInFloat32) return "the same model in float32";
    if (told.witness == kPlainAttention) return "the same model with eager attention";
    if (told.witness == kTrainingBranch) return "its training branch without dropout";
    const auto& model = told.passes->theirs.model;
    return fmt::format("transformers' own {} model on the same checkpoint", model ? model->family : "");
}

/// A comparison speaks of a first run and a second, which here are the witness and the program.
std::string withRunsNamed(const std::string& text, const Testimony& told) {
    static const std::regex kFirst(R"(\b([Tt]he) first(?: run)?\b(?! (?:operation|result|part|of|position|layer)\b))");
    static const std::regex kSecond(R"(\b([Tt]he) second(?: run)?\b)");
    const char* witness = told.witness == kInFloat32        ? "$1 float32 pass"
                          : told.witness == kPlainAttention ? "$1 eager pass"
                          : told.witness == kTrainingBranch ? "$1 training branch"
                                                            : "$1 original";
    return std::regex_replace(std::regex_replace(text, kFirst, witness), kSecond, "$1 program");
}

Observation describe(const Heard& heard, const PassDifference& found) {
    const auto& [stage, wrong, weight, operation] = found;
    const std::string figures =
        std::isinf(wrong.distance) ? "is not finite in one of them" : "differs by " + formatDistance(wrong.distance);
    const std::string where = wrong.buildsUp
                                  ? "An error builds up through the layers, and what each adds typically " + figures
                              : stage.isInLayer() ? fmt::format("What {} adds {}", stage.name, figures)
                                                  : "Every layer agrees, but the head's output " + figures;
    Observation observation{
        .facts = fmt::format("The model does not compute what {} does. {}.", describeWitness(heard.told), where),
        .layer = stage.isInLayer() ? std::optional(stage.layerInB) : std::nullopt};
    if (!operation) return observation;
    observation.facts += " " + withRunsNamed(operation->facts, heard.told);
    observation.part = operation->part;
    observation.places = operation->places;
    return withCause({withRunsNamed(operation->cause, heard.told), withRunsNamed(operation->fix, heard.told)},
                     std::move(observation));
}

Outcome againstLibrary(const Heard& heard, const PassDifference& found) {
    using enum WeightDifference::Kind;
    Observation observation = describe(heard, found);
    const auto& weight = found.weight;
    const bool isMisplaced = weight && (weight->kind == Transposed || weight->kind == RowsPermuted ||
                                        weight->kind == ColumnsPermuted || weight->kind == Swapped);
    const bool isBlamed =
        weight && (!found.operation || found.operation->facts.find(weight->name) != std::string::npos);
    const bool isVector = weight && weight->inB.find(',') == std::string::npos;
    const bool isConversion = weight && (weight->kind == Shifted || weight->kind == Misplaced);
    if (weight && !isMisplaced && !isConversion && (isBlamed || !isVector))
        return unchecked(fmt::format("the program's {} {}", weight->name, describeHow(*weight, "the checkpoint's")));
    if (weight && !found.operation)
        observation.facts +=
            fmt::format(" The program's {} {}.", weight->name, describeHow(*weight, "the checkpoint's"));
    // A port is meant to be the library's model, but a patch may be meant to change it.
    observation.isWarning = heard.told.passes->isPatched || (isConversion && isBlamed);
    if (observation.isWarning)
        observation.fix += (observation.fix.empty() ? "" : " ") +
                           std::string("If you change the model on purpose, ignore this warning.");
    return observation;
}

Outcome againstRowAlone(const Testimony& told) {
    if (!told.alone) return {};
    const auto& [encoder, padding, distance, isOfPadding, isLeftPadded, part, places] = *told.alone;
    const Cause leaks{fmt::format("Its {} the real positions in spite of the mask{}.",
                                  padding == 1 ? "one position of padding changes"
                                               : fmt::format("{} positions of padding change", padding),
                                  part.empty() ? "" : ", first in " + part),
                      isLeftPadded
                          ? "Pad an encoder's input on the right, or give it positions that skip the padding."
                          : "Mask the padding wherever positions are mixed, as in a convolution, a pooling or a norm."};
    const Cause mixes{"The other rows of the batch change it.",
                      "Check what the encoder computes across the batch, unless its rows are meant to interact."};
    return withCause(
        isOfPadding ? leaks : mixes,
        {.facts = fmt::format("The encoder {} gives row {} an output that differs by {} from what it gives "
                              "that row alone.",
                              encoder, told.row, formatDistance(static_cast<float>(distance))),
         .part = part,
         .places = places,
         .isWarning = true});
}

Outcome judgeWitnessMismatch(const Heard& heard) {
    const Testimony& told = heard.told;
    if (told.witness == kRowAlone) return againstRowAlone(told);
    if (!told.passes || !areComparable(*told.passes))
        return unchecked("neither a layer's output nor the logits could be compared");
    std::vector<Rounding> rounding =
        told.witness == kInFloat32 ? heard.trace.attachments<Rounding>() : std::vector<Rounding>();
    const Outlines& steps = heard.trace.steps();
    std::erase_if(rounding, [&](const Rounding& each) {
        return !steps.numbers().contains(each.step) || steps[each.step].model != steps[told.step].model;
    });
    const std::optional<PassDifference> found = comparePasses(*told.passes, heard.model, rounding);
    if (!found) return {};
    if (told.witness == kLibraryModel) return againstLibrary(heard, *found);
    Observation observation = describe(heard, *found);
    if (told.witness != kInFloat32) {
        observation.isWarning = true;
        if (observation.fix.empty()) observation.fix = "Make the two agree, unless they are meant to differ.";
        return observation;
    }
    // Some right models magnify their rounding, so only an operation that loses the numbers is at fault.
    if (!found->operation || !(found->operation->isNonFinite || found->operation->isOfPrecision))
        return unchecked(fmt::format("{} differs by {} in float32, but no one operation causes that", found->stage.name,
                                     formatDistance(found->wrong.distance)));
    observation.isWarning = !found->operation->isNonFinite;
    return observation;
}

}  // namespace

Rule witnessMismatch() {
    return {.name = "witness-mismatch",
            .holdsWhen = "the model computes what its library does, and the same in other circumstances",
            .view = RuleView::Inputs,
            .causes = {"*"},
            .witnesses = {kLibraryModel, kInFloat32, kPlainAttention, kTrainingBranch, kRowAlone},
            .checkTestimony = judgeWitnessMismatch};
}

}  // namespace genscope::rules
