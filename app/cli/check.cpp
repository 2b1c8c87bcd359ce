#include "app/cli/check.h"

#include <fmt/format.h>

#include "app/cli/output.h"
#include "core/base/strings.h"
#include "core/report/report.h"
#include "core/session/opening.h"

namespace genscope::cli {
namespace {

void requireRule(const std::string& name) {
    if (findRule(name) != nullptr) return;
    std::vector<const char*> names;
    for (const Rule& rule : allRules()) names.push_back(rule.name);
    throw InputError(name, fmt::format("no such rule; the rules are {}", fmt::join(names, ", ")));
}

}  // namespace

std::shared_ptr<TraceReader> openWithSteps(const TraceArguments& arguments) {
    auto trace = openTrace(arguments.trace, arguments.branch, arguments.request);
    trace->requireSteps();
    return trace;
}

int printComparison(const TraceDiff& comparison, std::initializer_list<const TraceReader*> traces,
                    const std::string& agreement, bool json) {
    std::vector<std::string> incomplete;
    for (const TraceReader* trace : traces) {
        if (trace->mayLackSteps()) incomplete.push_back(trace->path());
    }
    const auto& first = comparison.first;
    const bool hasAnswer = comparison.whyNot.empty();
    const std::string message = describeOutcome(comparison, agreement, !incomplete.empty());
    if (json) {
        printJson({{"diverged", hasAnswer ? Json(first.has_value()) : Json()},
                   {"step", first ? Json(first->step) : Json()},
                   {"row", first ? Json(first->row) : Json()},
                   {"position", first ? orNull(first->position) : Json()},
                   {"layer", first ? orNull(first->layer) : Json()},
                   {"compared", comparison.compared()},
                   {"compared_layers", comparison.hasLayers},
                   {"compared_logits", comparison.hasLogits},
                   {"only_in_a", comparison.onlyInA},
                   {"only_in_b", comparison.onlyInB},
                   {"unfollowed", comparison.unfollowed},
                   {"complete", comparison.isWhole() && incomplete.empty()},
                   {"incomplete_traces", incomplete},
                   {"message", message}});
    } else {
        printLine(message);
        std::ranges::for_each(describeUncompared(comparison), printLine);
        for (const std::string& name : incomplete) printLine(name + " is incomplete: steps may be missing");
    }
    return first ? kFoundProblem : hasAnswer ? kClean : kIncomplete;
}

RunJudge openToCheck(const std::vector<std::string>& files, const TraceArguments& arguments) {
    std::ranges::for_each(arguments.allowed, requireRule);
    std::ranges::for_each(arguments.required, requireRule);
    Ranks given;
    for (const std::string& file : files) given.push_back(openTrace(file, arguments.branch));
    return RunJudge(std::move(given), arguments.branch.has_value());
}

int printVerdict(RunJudge& run, const TraceArguments& arguments, bool json) {
    run.requireSteps(true);
    const Verdict verdict = run.verdict();
    const Ranks& traces = run.members().all();
    const bool areRanks = run.members().groupOf(*traces.front()) == traces;
    if (json) {
        printJson(verdictAsJson(verdict, arguments.allowed));
    } else {
        if (traces.size() > 1)
            printLine(fmt::format("The run has {} {}.", traces.size(), areRanks ? "ranks" : "processes"));
        printJudgement(verdict, run.stepCount());
    }
    bool lacksOne = false;
    for (const std::string& rule : arguments.required) {
        if (!verdict.unchecked.contains(rule)) continue;
        lacksOne = true;
        if (!json) printLine(fmt::format("{} is required, and was not checked.", rule));
    }
    return lacksOne ? kFoundProblem : exitStatusOf(verdict, arguments.allowed);
}

int check(const std::vector<std::string>& files, const TraceArguments& arguments, bool json) {
    RunJudge run = openToCheck(files, arguments);
    return printVerdict(run, arguments, json);
}

int diff(const TraceArguments& a, const TraceArguments& b, bool json) {
    const auto first = openWithSteps(a);
    const auto second = openWithSteps(b);
    return printComparison(compareTraces(*first, *second), {first.get(), second.get()}, "The traces agree", json);
}

int report(const TraceArguments& arguments, const ReportArguments& given, bool json) {
    RunJudge run = openToCheck({arguments.trace}, arguments);
    const std::optional<OutputKind> kind = kindOfReport(given.target);
    if (!kind) throw InputError(given.target, kNoReportName);
    requireReplaceable(given.target, *kind, {{Path(arguments.trace)}}, given.force);
    const Report made(run, {.redact = given.redact, .full = given.full, .request = arguments.request});
    made.write(given.target);
    const Verdict& verdict = made.verdict();
    if (json) {
        printJson({{"report", given.target},
                   {"redacted", given.redact},
                   {"holds", made.holds()},
                   {"verdict", nameOf(standingOf(verdict))},
                   {"complete", orNull(verdict.complete)}});
    } else {
        printLine("Wrote " + given.target);
        std::ranges::for_each(made.holds(), printLine);
        std::ranges::for_each(describeLost(verdict), printLine);
    }
    return kClean;
}

}  // namespace genscope::cli
