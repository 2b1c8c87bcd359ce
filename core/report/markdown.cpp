#include "core/report/markdown.h"

#include <algorithm>

#include <fmt/format.h>

#include "core/base/strings.h"
#include "core/io/outputs.h"
#include "core/trace/describe.h"

namespace genscope {
namespace {

constexpr int64_t kStepsAround = 2;
constexpr size_t kFindingsListed = 20;
constexpr size_t kMostQuoted = 800;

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

std::string describeSetUp(const Contents& contents) {
    std::string text = "| | |\n|---|---|\n";
    for (const auto& [label, quoted, prose] : contents.setUp)
        text += fmt::format("| {} | {}{}{} |\n", label, codeSpan(quoted, true),
                            quoted.empty() || prose.empty() ? "" : ": ", plainMarkdown(prose));
    return text;
}

std::string fenced(std::string_view text, const char* language) {
    return fmt::format("{0}{1}\n{2}{3}{0}\n", fenceFor(text, 3), language, text, text.ends_with('\n') ? "" : "\n");
}

std::string describeFindings(const Contents& contents, int64_t steps) {
    const Verdict& verdict = contents.verdict;
    std::string text = verdict.findings.empty() ? plainMarkdown(describeNoFindings(verdict, steps)) + "\n" : "";
    for (const Finding* listed : contents.listed(kFindingsListed)) {
        const Finding& finding = *listed;
        text += fmt::format(
            "{}- **{}** {}, {}: {}{}\n", finding.follows.empty() ? "" : "  ", plainMarkdown(finding.severity),
            codeSpan(finding.rule), describePlace(finding),
            plainMarkdown(shortened(messageOf(finding)) + (finding.proof.empty() ? "" : " Proof: " + finding.proof)),
            finding.source.empty() ? "" : " Called from " + codeSpan(finding.source) + ".");
    }
    if (verdict.findings.size() > kFindingsListed)
        text += fmt::format("- and {} more\n", verdict.findings.size() - kFindingsListed);
    const std::vector<std::string> gaps = describeScope(verdict);
    if (!gaps.empty()) text += "\n";
    for (const std::string& gap : gaps) text += fmt::format("- {}\n", plainMarkdown(shortened(gap)));
    return text;
}

std::string describeSteps(const TraceReader& trace, int64_t centre) {
    std::string text = "| step | past | fed | input | positions | slots | result |\n|---|---|---|---|---|---|---|\n";
    const int64_t end = std::min(centre + kStepsAround + 1, std::ssize(trace.steps()));
    for (int64_t number = std::max(centre - kStepsAround, trace.steps().first()); number < end; ++number) {
        const StepOutline& outline = trace.steps()[number];
        const StepOutline step = outline.listed() < outline.fed ? *trace.recordOrStandIn(number) : outline;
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

std::string describeComparison(const ComparisonContents& comparison) {
    std::string text = "### Comparison\n\n";
    for (const std::string& sentence : comparison.sentences) text += plainMarkdown(sentence) + "\n\n";
    for (const auto& [label, quoted] : comparison.quotes)
        text += fmt::format("- {}: {}\n", plainMarkdown(label), codeSpan(shortened(quoted)));
    if (!comparison.differences.empty()) text += "\nWhat differs:\n\n";
    for (const std::string& line : comparison.differences) text += fmt::format("- {}\n", plainMarkdown(line));
    return text + "\n";
}

}  // namespace

std::string markdownReport(const ComparisonContents& comparison) {
    return fmt::format("{}: {}\n\n{}", kMarkdownMark, comparison.title, describeComparison(comparison));
}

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

std::string markdownReport(const Contents& contents, std::span<const std::string> pictures) {
    const TraceReader& trace = contents.trace;
    const Finding* first = contents.first;
    const auto& comparison = contents.comparison;
    std::string text = comparison ? fmt::format("{}: {}", kMarkdownMark, comparison->title)
                       : first == nullptr
                           ? fmt::format("{}: no errors in what was checked", kMarkdownMark)
                           : fmt::format("{}: {} at step {}", kMarkdownMark, codeSpan(first->rule), first->step);
    text += fmt::format("{}\n\n", contents.caveat());
    if (!contents.description.empty()) text += fenced(printableLines(contents.description + "\n"), "text") + "\n";
    text += fmt::format("{}\n{}### Findings\n\n", describeSetUp(contents),
                        comparison ? describeComparison(*comparison) : "");
    for (const auto& [label, quoted, prose] : contents.tampering)
        text += fmt::format("{} {} {}.\n\n", label, codeSpan(quoted), prose);
    if (!contents.tampering.empty()) text += fmt::format("{}\n\n", kOnPurpose);
    text += describeFindings(contents, std::ssize(trace.steps())) + "\n";
    if (!contents.notes.empty()) text += "### Notes\n\n";
    for (const Contents::Line& line : contents.notes)
        text += fmt::format("- {}: {}\n{}", line.label, codeSpan(shortened(line.quoted)),
                            &line == &contents.notes.back() ? "\n" : "");
    if (!contents.exchange.empty()) text += "### Input and output\n\n";
    for (const Contents::Line& line : contents.exchange)
        text += fmt::format("- {}: {}\n", plainMarkdown(line.label), codeSpan(shortened(line.quoted)));
    text += (contents.exchange.empty() ? "### Steps\n\n" : "\n### Steps\n\n") +
            describeSteps(trace, first != nullptr || contents.step + 1 < std::ssize(trace.steps()) ? contents.step : 0);
    if (!pictures.empty()) text += fmt::format("\n### Step {}\n", contents.step);
    for (const std::string& name : pictures) text += fmt::format("\n![{}]({})\n", name.substr(0, name.find('.')), name);
    text += "\n### To reproduce\n\n" + fenced(contents.commands, "sh");
    if (!contents.script.empty())
        text += fmt::format("\n{}:\n\n{}", contents.scriptHeading, fenced(printableLines(contents.script), "python"));
    text += "\n### What this report holds\n\n";
    for (const std::string& line : contents.holds) text += fmt::format("- {}\n", plainMarkdown(line));
    return text;
}

}  // namespace genscope
