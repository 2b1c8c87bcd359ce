#include "core/report/markdown.h"

#include <algorithm>
#include <cctype>

#include <fmt/format.h>

#include "core/base/strings.h"
#include "core/trace/describe.h"

namespace genscope {
namespace {

constexpr int64_t kStepsAround = 2;
constexpr size_t kMostFindings = 20;
constexpr size_t kMostQuoted = 400;

std::string fenceFor(std::string_view text, size_t least) {
    size_t longest = 0;
    size_t run = 0;
    for (const char c : text) longest = std::max(longest, run = c == '`' ? run + 1 : 0);
    std::string fence(std::max(least, longest + 1), '`');
    return fence;
}

std::string shortened(const std::string& text) {
    return text.size() <= kMostQuoted ? text : toUtf8Lossy(text.substr(0, kMostQuoted)) + "…";
}

std::string describeSetUp(const TraceReader& trace) {
    const SessionInfo& session = trace.session();
    std::string text = "| | |\n|---|---|\n";
    const auto addRow = [&](const char* name, const std::string& cell) {
        text += fmt::format("| {} | {} |\n", name, cell);
    };
    for (const auto& [id, model] : trace.models()) {
        addRow("Model", codeSpan(model.name, true) + ": " + plainMarkdown(describeModel(model)));
        std::vector<std::string> devices;
        for (const DeviceInfo& device : model.devices)
            devices.push_back(fmt::format("{} ({})", device.name, device.description));
        addRow("Devices", plainMarkdown(fmt::format("{}", fmt::join(devices, ", "))));
    }
    std::vector<std::string> versions;
    for (const auto& [name, version] : session.versions) versions.push_back(fmt::format("{} {}", name, version));
    addRow("Versions", plainMarkdown(fmt::format("{}", fmt::join(versions, ", "))));
    if (session.writer == "genscope") addRow("Options", codeSpan(describeOptions(session), true));
    if (!session.command.empty()) addRow("Program", codeSpan(session.command, true));
    addRow("Steps", std::to_string(trace.steps().size()));
    return text;
}

std::string describeFindings(const Verdict& verdict, int64_t steps) {
    std::string text = verdict.findings.empty() ? plainMarkdown(describeNoFindings(verdict, steps)) + "\n" : "";
    for (const Finding& finding : std::span(verdict.findings).first(std::min(kMostFindings, verdict.findings.size()))) {
        text += fmt::format("{}- **{}** {}, {}: {}{}\n", finding.follows.empty() ? "" : "  ",
                            plainMarkdown(finding.severity), codeSpan(finding.rule), describePlace(finding),
                            plainMarkdown(shortened(finding.message)),
                            finding.source.empty() ? "" : " Called from " + codeSpan(finding.source) + ".");
    }
    if (verdict.findings.size() > kMostFindings)
        text += fmt::format("- and {} more\n", verdict.findings.size() - kMostFindings);
    const std::vector<std::string> gaps = describeUnjudged(verdict);
    if (!gaps.empty()) text += "\n";
    for (const std::string& gap : gaps) text += fmt::format("- {}\n", plainMarkdown(shortened(gap)));
    return text;
}

std::string describeInput(const TraceReader& trace) {
    std::string text;
    const std::vector<PlacedSegment> segments =
        trace.session().holdsSequence ? trace.segments() : std::vector<PlacedSegment>();
    for (const PlacedSegment& placed : std::span(segments).first(std::min(kMostFindings, segments.size()))) {
        text += fmt::format("- row {}, before step {}: {}\n", placed.segment.row, placed.step,
                            codeSpan(shortened(describeSegment(placed.segment))));
    }
    const auto rows = chosenByRow(trace.steps());
    for (size_t row = 0; row < std::min(kMostFindings, rows.size()); ++row) {
        if (rows[row].empty()) continue;
        const auto output = textOf(rows[row], [&](int64_t id) { return trace.piece(0, id); });
        text += fmt::format("- row {}, output: {}\n", row,
                            codeSpan(shortened(output.value_or(fmt::format("{}", fmt::join(rows[row], ","))))));
    }
    return text.empty() ? "" : "### Input and output\n\n" + text + "\n";
}

std::string describeSteps(const TraceReader& trace, int64_t centre) {
    std::string text = "| step | past | fed | input | positions | slots | result |\n|---|---|---|---|---|---|---|\n";
    const int64_t end = std::min(centre + kStepsAround + 1, std::ssize(trace.steps()));
    for (int64_t number = std::max<int64_t>(centre - kStepsAround, 0); number < end; ++number) {
        const StepOutline& step = trace.steps()[number];
        const auto piece = trace.piece(step.model, step.chosen[0]);
        const std::string result = step.failed ? "failed"
                                   : step.chosen[0] == kNoToken
                                       ? ""
                                       : codeSpan(piece.value_or(std::to_string(step.chosen[0])), true);
        text +=
            fmt::format("| {} | {} | {} | {} | {} | {} | {} |\n",
                        number == centre ? fmt::format("**{}**", number) : std::to_string(number), step.past, step.fed,
                        describeFed(step), describePositions(step, 0), formatRuns(toRuns(step.slots)), result);
    }
    return text;
}

std::string describeCommands(const TraceReader& trace, const std::string& traceName) {
    const std::string file = shellWord(traceName);
    std::string commands = fmt::format("genscope {}\ngenscope-cli check {}\n", file, file);
    const SessionInfo& session = trace.session();
    if (session.holdsSequence) {
        const ModelInfo& model = trace.model();
        commands += fmt::format("genscope-cli replay {}{}\n", file,
                                model.path.empty() ? "" : " --model " + shellWord(model.name));
    } else if (!session.command.empty()) {
        commands += fmt::format("python -m genscope record -o {} {}\n", file, printable(session.command));
    }
    const std::string fence = fenceFor(commands, 3);
    return fmt::format("{}sh\n{}{}\n", fence, commands, fence);
}

}  // namespace

std::string codeSpan(std::string_view text, bool inTable) {
    std::string shown;
    for (const char c : printable(text)) shown += c == '|' && inTable ? std::string("\\|") : std::string(1, c);
    if (shown.empty()) return "";
    // One space on each side is dropped by the renderer, unless there is nothing else.
    const bool needsRoom = shown.find('`') != std::string::npos || (shown.starts_with(' ') && shown.ends_with(' '));
    const std::string room = needsRoom && shown.find_first_not_of(' ') != std::string::npos ? " " : "";
    const std::string fence = fenceFor(shown, 1);
    return fence + room + shown + room + fence;
}

std::string plainMarkdown(std::string_view text) {
    std::string escaped;
    for (const char c : printable(text)) {
        if (std::string_view("\\`*_[]<>|&~$#@!").find(c) != std::string_view::npos) escaped += '\\';
        escaped += c;
    }
    return escaped;
}

std::string shellWord(std::string_view text) {
    const auto isSafe = [](unsigned char c) {
        return std::isalnum(c) != 0 || std::string_view("_-./:=,").find(static_cast<char>(c)) != std::string_view::npos;
    };
    if (!text.empty() && std::ranges::all_of(text, isSafe)) return std::string(text);
    std::string quoted = "'";
    for (const char c : printable(text)) quoted += c == '\'' ? std::string("'\\''") : std::string(1, c);
    return quoted + "'";
}

std::string markdownReport(const TraceReader& trace, const Verdict& verdict, const std::string& traceName) {
    const auto& findings = verdict.findings;
    const auto error = std::ranges::find_if(findings, &Finding::isError);
    const Finding* first = error != findings.end() ? &*error : findings.empty() ? nullptr : findings.data();
    std::string text = first == nullptr
                           ? "## genscope report: nothing wrong in what was checked\n\n"
                           : fmt::format("## genscope report: {} at step {}\n\n", codeSpan(first->rule), first->step);
    text += describeSetUp(trace) + "\n### Findings\n\n" + describeFindings(verdict, std::ssize(trace.steps())) + "\n" +
            describeInput(trace);
    const int64_t centre = std::min(first != nullptr ? first->step : 0, std::ssize(trace.steps()) - 1);
    text += "### Steps\n\n" + describeSteps(trace, centre);
    if (const auto record = trace.recordOrStandIn(centre); !record->fault.empty()) {
        text += fmt::format("\nThe fault {} was switched on.\n", codeSpan(record->fault));
    }
    text += "\n### To reproduce\n\n" + describeCommands(trace, traceName);
    if (trace.session().redacted)
        text += "\nThe prompt, tokens, embeddings, local paths and source lines are left out.\n";
    return text;
}

}  // namespace genscope
