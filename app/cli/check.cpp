#include <fmt/format.h>

#include "app/cli/commands.h"
#include "app/cli/output.h"
#include "core/base/strings.h"
#include "core/check/checker.h"
#include "core/generate/reference.h"
#include "core/generate/restart.h"
#include "core/report/report.h"

namespace genscope::cli {
namespace {

TraceReader openWithSteps(const TraceArguments& arguments) {
    TraceReader trace(arguments.trace, arguments.branch.value_or(0));
    if (trace.steps().empty()) throw InputError(trace.path(), "the trace has no steps");
    return trace;
}

void requireRule(const std::string& name) {
    if (findRule(name) != nullptr) return;
    std::vector<const char*> names;
    for (const Rule& rule : allRules()) names.push_back(rule.name);
    throw InputError(name, fmt::format("no such rule; there are {}", fmt::join(names, ", ")));
}

/// The reference runs on one device, in the trace's own arithmetic where we have it.
LoadOptions referenceOptions(const TraceReader& trace) {
    const std::string& dtype = trace.model().dtype;
    return {.dtype = dtype == "bfloat16" || dtype == "float16" ? dtype : "float32"};
}

int printComparison(const Comparison& comparison, const std::string& agreement, bool json) {
    const auto& first = comparison.first;
    const std::string message =
        first ? first->message
              : fmt::format("{} over {}.", agreement, countOf(std::ssize(comparison.positions), "position"));
    if (json) {
        printJson({{"diverged", first.has_value()},
                   {"step", first ? Json(first->step) : Json()},
                   {"row", first ? Json(first->row) : Json()},
                   {"position", first ? orNull(first->position) : Json()},
                   {"layer", first ? orNull(first->layer) : Json()},
                   {"compared", comparison.positions.size()},
                   {"message", message}});
    } else {
        printLine(message);
        if (comparison.onlyInA > 0)
            printLine(fmt::format("The second does not reach {}.", countOf(comparison.onlyInA, "position")));
    }
    return first ? kFoundProblem : kClean;
}

}  // namespace

int check(const TraceArguments& arguments, bool json) {
    std::ranges::for_each(arguments.allowed, requireRule);
    const TraceReader trace = openWithSteps(arguments);
    std::optional<std::vector<ReferenceGap>> gaps;
    if (arguments.model) gaps = measureAgainstReference(trace, loadModel(*arguments.model, referenceOptions(trace)));
    const Verdict verdict = checkTrace(trace, gaps);
    if (json) {
        printJson(verdictAsJson(verdict));
    } else {
        printFindings(verdict);
        if (verdict.findings.empty()) printLine(describeNoFindings(verdict, std::ssize(trace.steps())));
        std::ranges::for_each(describeUnjudged(verdict), printLine);
    }
    return hasError(verdict, arguments.allowed) ? kFoundProblem : kClean;
}

int diff(const TraceArguments& a, const TraceArguments& b, bool json) {
    return printComparison(compareTraces(openWithSteps(a), openWithSteps(b)), "The traces agree", json);
}

int replay(const TraceArguments& arguments, bool json) {
    const TraceReader trace = openWithSteps(arguments);
    requireRepeatable(trace);
    const auto model = loadModel(arguments.model.value_or(trace.model().path), usableHere(trace.session().load));
    return printComparison(reproduce(trace, model), "The trace reproduces", json);
}

int report(const TraceArguments& arguments, const std::string& target, bool redact, bool json) {
    const TraceReader trace = openWithSteps(arguments);
    const Verdict verdict = checkTrace(trace);
    writeReport(trace, verdict, target, {.redact = redact});
    if (json) {
        printJson({{"report", target}, {"redacted", redact}});
    } else {
        printLine("Wrote " + target);
    }
    return kClean;
}

}  // namespace genscope::cli
