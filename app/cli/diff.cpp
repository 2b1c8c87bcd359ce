#include "app/cli/diff.h"

#include <cmath>

#include <fmt/format.h>

#include "app/cli/inputs.h"
#include "app/cli/output.h"
#include "app/cli/run.h"
#include "core/base/strings.h"
#include "core/report/report.h"
#include "core/session/comparison.h"
#include "core/session/opening.h"

namespace genscope::cli {
namespace {

Json explanationAsJson(const Explanation& told, const std::string& message) {
    const TraceDiff& diff = told.diff;
    const auto& first = diff.first;
    Json differences = Json::array();
    for (const Difference& each : told.differences) {
        differences.push_back({{"kind", each.kind},
                               {"name", each.name},
                               {"a", orNull(each.a)},
                               {"b", orNull(each.b)},
                               {"effect", each.effect.empty() ? Json() : Json(each.effect)}});
    }
    Json parts = Json::array();
    for (size_t stage = 0; stage < diff.errors.typical.size(); ++stage) {
        if (!std::isnan(diff.errors.typical[stage]))
            parts.push_back({{"name", diff.stages[stage].name},
                             {"distance", diff.errors.typical[stage]},
                             {"limit", diff.errors.limits[stage]}});
    }
    const auto& drift = told.drift;
    return {{"diverged", orNull(told.diverges())},
            {"step", first ? Json(first->step) : Json()},
            {"row", first ? Json(first->row) : Json()},
            {"position", first ? orNull(first->position) : Json()},
            {"layer", first ? orNull(first->layer) : Json()},
            {"compared", diff.compared},
            {"compared_layers", diff.hasLayers},
            {"compared_logits", diff.hasLogits},
            {"only_in_a", diff.onlyInA},
            {"only_in_b", diff.onlyInB},
            {"unfollowed", diff.unfollowed},
            {"complete", diff.isWhole() && told.incomplete.empty()},
            {"incomplete_traces", told.incomplete},
            {"message", message},
            {"cause", told.cause ? findingAsJson(*told.cause) : Json()},
            {"place_in_a", told.lineInFirst ? placeAsJson(*told.lineInFirst) : Json()},
            {"differences", differences},
            {"parts", parts},
            {"kl_divergence", drift ? Json(drift->klDivergence) : Json()},
            {"top_token_agreement", drift ? Json(drift->agreement) : Json()},
            {"notes", told.notes}};
}

void printSourceLine(const char* side, const SourcePlace& place) {
    printLine(fmt::format("  {:7} {}:{}: {}", side, place.file, place.line, place.statement));
}

}  // namespace

int printExplanation(const Explanation& explanation, const std::string& agreement, bool json) {
    const std::string message = headlineOf(explanation, agreement);
    const auto& cause = explanation.cause;
    if (json) {
        printJson(explanationAsJson(explanation, message));
    } else {
        const std::string where = describeWhere(explanation);
        if (!where.empty()) printLine(where);
        printLine((where.empty() ? "" : "  ") + message);
        if (cause && !cause->proof.empty()) printLine("  Proof: " + cause->proof);
        if (explanation.lineInFirst) printSourceLine("first:", *explanation.lineInFirst);
        if (cause && !cause->places.empty()) printSourceLine("second:", cause->places[0]);
        if (explanation.drift) printLine(describeDrift(*explanation.drift));
        const std::vector<std::string> lines = summariseDifferences(explanation.differences);
        if (!lines.empty()) printLine("What differs:");
        for (const std::string& line : lines) printLine("  " + line);
        std::ranges::for_each(explanation.notes, printLine);
        for (const std::string& name : explanation.incomplete) printLine(name + " is incomplete: steps may be missing");
    }
    return cause ? kFoundProblem : explanation.diverges() ? kClean : kIncomplete;
}

int diff(const DiffArguments& arguments, const RunArguments& given, bool json) {
    const bool areCommands = !arguments.commands.empty();
    if (areCommands ? arguments.commands.size() != 2 || !arguments.sides[0].trace.empty()
                    : arguments.sides[1].trace.empty())
        throw InputError("diff", "give it two paths, or --run twice. The one that works comes first");
    ComparisonRequest request{.python = given.python.value_or(""),
                              .trustsCode = given.trustsCode,
                              .onlyFiles = arguments.onlyFiles,
                              .host = given.host};
    std::vector<Path> read;
    for (size_t side = 0; side < 2; ++side) {
        const TraceArguments& own = arguments.sides.at(side);
        ComparedSide& made = request.sides.at(side) =
            sideNamedOn(*given.host, areCommands ? arguments.commands[side] : own.trace, areCommands);
        if (made.kind == ComparedSide::Kind::Trace) made.text = fetchTrace(*given.host, made.text).copy;
        made.branch = own.branch;
        made.request = own.request;
        read.emplace_back(made.text);
        if (made.kind != ComparedSide::Kind::Checkpoint && (!given.inputs.empty() || arguments.onlyFiles))
            throw InputError(made.text,
                             "it is not a checkpoint, and inputs and --files-only apply only to two of those");
    }
    if (!given.inputs.empty()) {
        requireSoundInputs(given);
        request.inputs = [&](const ModelInfo& model) { return readInputs(given, model); };
    }
    if (arguments.report) {
        const std::optional<OutputKind> kind = kindOfReport(*arguments.report);
        if (!kind) throw InputError(*arguments.report, kNoReportName);
        requireReplaceable(*arguments.report, *kind, read, given.force);
    }
    request.say = [](const std::string& what) { fmt::print(stderr, "genscope: {}\n", printable(what)); };
    stopOnInterrupt();
    try {
        const Compared compared = compareSides(request, [](double) {
            if (isInterrupted()) throw Cancelled();
        });
        if (arguments.report) writeComparisonReport(compared, request.sides[1], *arguments.report);
        const auto are = [&](ComparedSide::Kind kind) {
            return std::ranges::count(request.sides, kind, &ComparedSide::kind) == 2;
        };
        return printExplanation(compared.explanation,
                                are(ComparedSide::Kind::Trace)        ? "The traces agree"
                                : are(ComparedSide::Kind::Checkpoint) ? "The checkpoints agree"
                                                                      : "The runs agree",
                                json);
    } catch (const Cancelled&) {
        return kInterrupted;
    }
}

}  // namespace genscope::cli
