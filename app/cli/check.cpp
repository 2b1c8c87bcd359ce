#include "app/cli/check.h"

#include <fmt/format.h>

#include "app/cli/output.h"
#include "core/base/strings.h"
#include "core/check/witnesses.h"
#include "core/report/report.h"
#include "core/session/fed_checkpoint.h"
#include "core/session/gguf_reference.h"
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

RunJudge openToCheck(const std::vector<std::string>& files, const TraceArguments& arguments) {
    std::ranges::for_each(arguments.allowed, requireRule);
    std::ranges::for_each(arguments.required, requireRule);
    Ranks given;
    for (const std::string& file : files)
        given.push_back(openTrace(fetchTrace(*arguments.host, file).copy, arguments.branch));
    return RunJudge(std::move(given), arguments.branch.has_value());
}

int printVerdict(RunJudge& run, const TraceArguments& arguments, bool json, const Path& model) {
    return printVerdict(run, arguments, json, [&](Verdict& verdict) {
        if (!model.empty()) blameLoadedWeights(*run.members().first(), model, verdict);
    });
}

bool isOfLlamaCpp(const std::string& trace) {
    return openTrace(trace)->model().isGguf;
}

int printVerdict(RunJudge& run, const TraceArguments& arguments, bool json,
                 const std::function<void(Verdict&)>& complete) {
    run.requireSteps(true);
    Verdict verdict = run.verdict();
    if (complete) complete(verdict);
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
        if (!verdict.unchecked.contains(rule) && std::ranges::count(rulesWithoutWitness(verdict), rule) == 0) continue;
        lacksOne = true;
        if (!json) printLine(fmt::format("{} is required, and was not checked.", rule));
    }
    return lacksOne ? kFoundProblem : exitStatusOf(verdict, arguments.allowed);
}

int check(const std::vector<std::string>& files, const TraceArguments& arguments, bool json) {
    RunJudge run = openToCheck(files, arguments);
    return printVerdict(run, arguments, json);
}

int checkInPython(const std::vector<std::string>& files, const TraceArguments& arguments, bool json) {
    RunJudge run = openToCheck(files, arguments);
    run.requireSteps();
    if (run.members().first()->model().isGguf) {
        if (arguments.host->isRemote())
            throw InputError("--ssh",
                             "a trace of llama.cpp is held to its checkpoint only where both files are, so run the "
                             "check on that host");
        GgufReference reference(
            run, {arguments.model.value_or(""), arguments.gguf, arguments.python.value_or(""), arguments.trustsCode});
        run.setReference([&](const TraceReader& trace) { return reference.measure(trace); });
        return printVerdict(run, arguments, json, [&](Verdict& verdict) { reference.complete(run, verdict); });
    }
    const Path folder = arguments.host->modelFolder(arguments.model.value_or(""));
    run.setReference([&](const TraceReader& trace) {
        return measureInPython(arguments.host, trace, folder, arguments.python.value_or(""), arguments.trustsCode);
    });
    return printVerdict(run, arguments, json, arguments.host->isRemote() ? Path() : folder);
}

int report(const TraceArguments& arguments, const ReportArguments& given, bool json) {
    RunJudge run = openToCheck({arguments.trace}, arguments);
    const std::optional<OutputKind> kind = kindOfReport(given.target);
    if (!kind) throw InputError(given.target, kNoReportName);
    requireReplaceable(given.target, *kind, {{Path(arguments.trace)}}, given.force);
    if (given.step && !run.members().first()->steps().numbers().contains(*given.step))
        throw InputError(arguments.trace, "the trace has no step " + std::to_string(*given.step));
    Report made(run, {.redact = given.redact, .full = given.full, .request = arguments.request, .step = given.step});
    made.describe(given.description);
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
