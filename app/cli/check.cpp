#include "app/cli/check.h"

#include <fmt/format.h>

#include "app/cli/output.h"
#include "core/base/strings.h"
#include "core/check/checker.h"
#include "core/report/report.h"

namespace genscope::cli {
namespace {

void requireRule(const std::string& name) {
    if (findRule(name) != nullptr) return;
    std::vector<const char*> names;
    for (const Rule& rule : allRules()) names.push_back(rule.name);
    throw InputError(name, fmt::format("no such rule; there are {}", fmt::join(names, ", ")));
}

}  // namespace

TraceReader openWithSteps(const TraceArguments& arguments) {
    TraceReader trace(arguments.trace, arguments.branch.value_or(0), arguments.request);
    trace.requireSteps();
    return trace;
}

int printComparison(const Comparison& comparison, std::initializer_list<const TraceReader*> traces,
                    const std::string& agreement, bool json) {
    std::vector<std::string> incomplete;
    for (const TraceReader* trace : traces) {
        if (trace->mayLackSteps()) incomplete.push_back(trace->path());
    }
    const bool isWhole = comparison.isWhole() && incomplete.empty();
    const auto& first = comparison.first;
    const std::string count = countOf(std::ssize(comparison.positions), "position");
    const std::string message = first ? first->message
                                      : fmt::format("{} over {}{}.", agreement, count,
                                                    !comparison.isWhole() ? ", which is only a part of them"
                                                    : isWhole             ? ""
                                                                          : ", which may be only a part of the run");
    if (json) {
        printJson({{"diverged", first.has_value()},
                   {"step", first ? Json(first->step) : Json()},
                   {"row", first ? Json(first->row) : Json()},
                   {"position", first ? orNull(first->position) : Json()},
                   {"layer", first ? orNull(first->layer) : Json()},
                   {"compared", comparison.positions.size()},
                   {"only_in_a", comparison.onlyInA},
                   {"only_in_b", comparison.onlyInB},
                   {"unfollowed", comparison.unfollowed},
                   {"complete", isWhole},
                   {"incomplete_traces", incomplete},
                   {"message", message}});
    } else {
        printLine(message);
        std::ranges::for_each(describeUncompared(comparison), printLine);
        for (const std::string& name : incomplete) printLine(name + " is " + describeIncomplete());
    }
    return first ? kFoundProblem : kClean;
}

Ranks openToCheck(const std::vector<std::string>& files, const TraceArguments& arguments) {
    std::ranges::for_each(arguments.allowed, requireRule);
    std::ranges::for_each(arguments.required, requireRule);
    Ranks ranks = openRun(files, arguments.branch.value_or(0));
    longestOf(ranks).requireSteps();
    return ranks;
}

const TraceReader& longestOf(const Ranks& ranks) {
    return *std::ranges::max(ranks, {}, [](const auto& each) { return each->steps().size(); });
}

int printVerdict(const Verdict& verdict, const Ranks& ranks, const TraceArguments& arguments, bool json) {
    if (json) {
        printJson(verdictAsJson(verdict));
    } else {
        if (ranks.size() > 1) printLine(fmt::format("The run has {} ranks.", ranks.size()));
        printJudgement(verdict, longestOf(ranks).steps().numbers().size());
    }
    bool lacksOne = false;
    for (const std::string& rule : arguments.required) {
        if (!verdict.unchecked.contains(rule)) continue;
        lacksOne = true;
        if (!json) printLine(fmt::format("{} is required, and was not checked.", rule));
    }
    return lacksOne || hasError(verdict, arguments.allowed) ? kFoundProblem : kClean;
}

int check(const std::vector<std::string>& files, const TraceArguments& arguments, bool json) {
    const Ranks ranks = openToCheck(files, arguments);
    return printVerdict(checkRun(ranks), ranks, arguments, json);
}

int diff(const TraceArguments& a, const TraceArguments& b, bool json) {
    const TraceReader first = openWithSteps(a);
    const TraceReader second = openWithSteps(b);
    return printComparison(compareTraces(first, second), {&first, &second}, "The traces agree", json);
}

int report(const TraceArguments& arguments, const std::string& target, bool redact, bool json) {
    const TraceReader trace = openWithSteps({arguments.trace, arguments.branch});
    const Verdict verdict = checkRun(openRun({{arguments.trace}}, trace.branch()));
    writeReport(trace, verdict, target, {.redact = redact, .request = arguments.request});
    if (json) {
        printJson({{"report", target}, {"redacted", redact}, {"complete", orNull(verdict.complete)}});
    } else {
        printLine("Wrote " + target);
        if (verdict.complete == false) printLine(describeIncomplete());
    }
    return kClean;
}

}  // namespace genscope::cli
