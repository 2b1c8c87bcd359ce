#include "core/report/html.h"

#include <sstream>

#include <fmt/format.h>

#include "core/report/svg.h"
#include "core/trace/describe.h"

namespace genscope {
namespace {

constexpr size_t kMostFindings = 50;

constexpr const char* kStyle = R"(
.genscope {font: 14px/1.5 sans-serif; color: #14171a; background: #fff; max-width: 860px; margin: auto; padding: 8px 20px}
.genscope h1 {font-size: 20px; margin: 12px 0}
.genscope h2 {font-size: 16px; margin: 22px 0 6px; border-bottom: 1px solid #d3dce6}
.genscope h2::first-letter {text-transform: uppercase}
.genscope p {margin: 4px 0}
.genscope svg {max-width: 100%; height: auto; display: block}
.genscope code, .genscope pre {font: 12.5px monospace; color: inherit; background: #f1f2f4; white-space: pre-wrap; overflow-wrap: anywhere}
.genscope pre {padding: 8px}
.genscope dl {display: grid; grid-template-columns: max-content 1fr; gap: 2px 16px}
.genscope dt, .genscope dd {float: none; width: auto; margin: 0; padding: 0}
.genscope dt, .genscope .quiet {color: #59606a; font-weight: normal}
.genscope .finding {border-left: 4px solid #d55e00; padding: 2px 12px; margin: 10px 0}
.genscope .warning {border-color: #f0c33c}
.genscope .follows {margin-left: 28px; border-color: #b4bac3}
)";

std::string code(const std::string& text) {
    return text.empty() ? "" : "<code>" + plainMarkup(text) + "</code>";
}

std::string listOf(const char* heading, const std::vector<Contents::Line>& lines) {
    std::string items;
    for (const auto& [label, quoted, prose] : lines)
        items += fmt::format("<dt>{}</dt><dd>{} {}</dd>\n", plainMarkup(label), code(quoted), plainMarkup(prose));
    return items.empty() ? "" : fmt::format("<h2>{}</h2>\n<dl>\n{}</dl>\n", heading, items);
}

std::string describe(const Finding& finding) {
    std::string text =
        fmt::format(R"(<div class="finding{}{}"><p><b>{}</b> {} {}{}</p><p>{}</p>)", isError(finding) ? "" : " warning",
                    finding.follows.empty() ? "" : " follows", plainMarkup(finding.severity), code(finding.rule),
                    plainMarkup(describePlace(finding)),
                    finding.follows.empty() ? "" : ", follows from " + plainMarkup(finding.follows),
                    plainMarkup(messageOf(finding)));
    if (!finding.proof.empty()) text += "<p><b>Proof:</b> " + plainMarkup(finding.proof) + "</p>";
    if (!finding.source.empty() && finding.follows.empty())
        text += R"(<p class="quiet">called from )" + code(finding.source) + "</p>";
    return text + "</div>\n";
}

std::string describeVerdict(const Contents& contents) {
    std::string text;
    for (const auto& [label, quoted, prose] : contents.tampering)
        text += fmt::format("<p>{} {} {}.</p>\n", label, code(quoted), prose);
    if (!text.empty()) text += fmt::format("<p>{}</p>\n", kOnPurpose);
    const std::vector<Finding>& findings = contents.verdict.findings;
    if (findings.empty())
        text +=
            "<p>" + plainMarkup(describeNoFindings(contents.verdict, std::ssize(contents.trace.steps()))) + "</p>\n";
    for (const Finding* finding : contents.listed(kMostFindings)) text += describe(*finding);
    if (findings.size() > kMostFindings) text += fmt::format("<p>and {} more</p>\n", findings.size() - kMostFindings);
    for (const std::string& gap : describeScope(contents.verdict))
        text += R"(<p class="quiet">)" + plainMarkup(gap) + "</p>\n";
    return text;
}

std::string describeInHtml(const ComparisonContents& comparison) {
    std::string text = "<h2>Comparison</h2>\n";
    for (const std::string& sentence : comparison.sentences) text += "<p>" + plainMarkup(sentence) + "</p>\n";
    std::vector<Contents::Line> quotes;
    for (const auto& [label, quoted] : comparison.quotes) quotes.push_back({label, quoted});
    text += comparison.picture + listOf("Both runs", quotes) +
            (comparison.differences.empty() ? "" : "<h2>What differs</h2>\n");
    for (const std::string& line : comparison.differences) text += "<p>" + plainMarkup(line) + "</p>\n";
    return text;
}

std::string pageOf(const std::string& title, const std::string& body) {
    // The two other classes keep a notebook from taking users' dollar signs for mathematics.
    return fmt::format(R"(<!doctype html>
<html lang="en">
<meta charset="utf-8">
<meta name="viewport" content="width=device-width">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">
<title>{0}</title>
<article class="genscope tex2jax_ignore mathjax_ignore">
<style>{1}</style>
<h1>{0}</h1>
{2}</article>
</html>
)",
                       title, kStyle, body);
}

}  // namespace

std::string htmlReport(const ComparisonContents& comparison) {
    return pageOf("genscope: " + plainMarkup(comparison.title), describeInHtml(comparison));
}

std::string htmlReport(const Contents& contents) {
    std::string title =
        contents.first == nullptr
            ? "genscope: no errors in what was checked"
            : fmt::format("genscope: {} at step {}", plainMarkup(contents.first->rule), contents.first->step);
    if (contents.comparison) title = "genscope: " + plainMarkup(contents.comparison->title);
    title += contents.caveat();
    std::string body;
    std::istringstream description(contents.description);
    for (std::string line; std::getline(description, line);) body += "<p>" + plainMarkup(line) + "</p>\n";
    if (contents.comparison) body += describeInHtml(*contents.comparison) + "<h2>Findings</h2>\n";
    body += describeVerdict(contents) + listOf("Notes", contents.notes) + listOf("Input and output", contents.exchange);
    for (const Contents::View& view : contents.views) {
        body += fmt::format("<h2>{} at step {}</h2>\n{}\n", view.name, contents.step, fmt::join(view.pictures, "\n"));
        if (!view.whyEmpty.empty()) body += R"(<p class="quiet">)" + plainMarkup(view.whyEmpty) + "</p>\n";
    }
    body +=
        listOf("Set-up", contents.setUp) + "<h2>To reproduce</h2>\n<pre>" + plainMarkup(contents.commands) + "</pre>\n";
    if (!contents.script.empty()) {
        body += fmt::format("<details><summary>{}</summary><pre>{}</pre></details>\n", contents.scriptHeading,
                            plainMarkup(contents.script));
    }
    body += "<h2>What this report holds</h2>\n";
    for (const std::string& line : contents.holds) body += "<p>" + plainMarkup(line) + "</p>\n";
    return pageOf(title, body);
}

}  // namespace genscope
