#include "app/cli/output.h"

#include <cmath>

#include <fmt/format.h>

#include "app/cli/commands.h"
#include "core/base/strings.h"
#include "core/check/witnesses.h"
#include "core/session/verdict.h"

namespace genscope::cli {
namespace {

size_t characterCount(std::string_view text) {
    return std::ranges::count_if(text, [](char byte) { return (byte & 0xC0) != 0x80; });
}

/// The core names no flag, since the window shows its words too.
Verdict withFlags(Verdict verdict) {
    const bool isOfLlamaCpp = verdict.unchecked.contains("conversion");  // whose recorder runs no reference
    for (auto& [rule, why] : verdict.unchecked) {
        if (why == "no reference was run")
            why += isOfLlamaCpp ? "; use check --model" : "; use check --model, or leave out --no-verify";
    }
    return verdict;
}

}  // namespace

void printLine(std::string_view text) {
    fmt::print("{}\n", printable(text));
}

void printJson(const Json& object) {
    fmt::print("{}\n", dumpJson(object));
}

void printTable(const std::vector<std::vector<std::string>>& rows) {
    std::vector<size_t> widths(rows.front().size());
    for (const auto& row : rows) {
        for (size_t column = 0; column < row.size(); ++column) {
            widths[column] = std::max(widths[column], characterCount(printable(row[column])));
        }
    }
    for (const auto& row : rows) {
        std::string line;
        for (size_t column = 0; column < row.size(); ++column) {
            const std::string cell = printable(row[column]);
            line += cell + std::string(widths[column] - characterCount(cell) + 2, ' ');
        }
        fmt::print("{}\n", line.substr(0, line.find_last_not_of(' ') + 1));
    }
}

Json rowsAsJson(const Rows& rows, const PieceOf& pieceOf) {
    Json list = Json::array();
    for (const auto& ids : rows) list.push_back({{"ids", ids}, {"text", orNull(textOf(ids, pieceOf))}});
    return list;
}

void printRows(const Rows& rows, const PieceOf& pieceOf) {
    for (size_t row = 0; row < rows.size(); ++row) {
        const std::string text = textOf(rows[row], pieceOf).value_or(fmt::format("{}", fmt::join(rows[row], ",")));
        fmt::print("{}{}\n", rows.size() > 1 ? fmt::format("row {}: ", row) : "", printableLines(text));
    }
}

int exitStatusOf(const Verdict& verdict, std::span<const std::string> allowed) {
    const Standing standing = standingOf(verdict, allowed);
    return standing == Standing::Clean ? kClean : standing == Standing::Errors ? kFoundProblem : kIncomplete;
}

Json placeAsJson(const SourcePlace& place) {
    return {{"file", place.file}, {"line", place.line}, {"function", place.function}};
}

Json findingAsJson(const Finding& finding) {
    const auto textOrNull = [](const std::string& text) { return text.empty() ? Json() : Json(text); };
    Json places = Json::array();
    for (const SourcePlace& place : finding.places) places.push_back(placeAsJson(place));
    return {{"rule", finding.rule},
            {"severity", finding.severity},
            {"step", finding.step},
            {"last_step", finding.lastStep},
            {"layer", orNull(finding.layer)},
            {"row", finding.row},
            {"request", orNull(finding.request)},
            {"rank", orNull(finding.rank)},
            {"branch", finding.branch},
            {"trace", textOrNull(finding.trace)},
            {"proof", textOrNull(finding.proof)},
            {"message", messageOf(finding)},
            {"facts", finding.facts},
            {"cause", textOrNull(finding.cause)},
            {"fix", textOrNull(finding.fix)},
            {"part", textOrNull(finding.part)},
            {"places", places},
            {"statement", finding.places.empty() ? Json() : textOrNull(finding.places.front().statement)},
            {"follows", textOrNull(finding.follows)},
            {"source", textOrNull(finding.source)}};
}

Json verdictAsJson(const Verdict& verdict, std::span<const std::string> allowed) {
    Json object{{"verdict", nameOf(standingOf(verdict, allowed))},
                {"incomplete_because", verdict.lost},
                {"findings", Json::array()},
                {"unchecked", Json::array()},
                {"unchecked_because", withFlags(verdict).unchecked},
                {"remarks", verdict.remarks},
                {"witnesses", verdict.heard},
                {"without_witness", rulesWithoutWitness(verdict)},
                {"notes", verdict.notes},
                {"reference", Json()},
                {"complete", orNull(verdict.complete)}};
    if (const auto& held = verdict.reference) {
        object["reference"] = {
            {"steps", held->steps},
            {"judged", held->judged},
            {"tolerance", held->judged > 0 ? Json(std::round(held->tolerance * 1e5) / 1e5) : Json()}};
    }
    for (const Finding& finding : verdict.findings) object["findings"].push_back(findingAsJson(finding));
    for (const auto& entry : verdict.unchecked) object["unchecked"].push_back(entry.first);
    return object;
}

void printFindings(const Verdict& verdict) {
    for (const Finding& finding : verdict.findings) {
        const std::string indent = finding.follows.empty() ? "" : "    ";
        printLine(fmt::format("{}{} [{}] {}{}", indent, finding.severity, finding.rule, describePlace(finding),
                              finding.follows.empty() ? "" : ", follows from " + finding.follows));
        printLine(indent + "  " + messageOf(finding));
        if (!finding.proof.empty()) printLine(indent + "  Proof: " + finding.proof);
        if (!finding.follows.empty()) continue;
        if (finding.places.size() > 1) {
            const SourcePlace& first = finding.places.front();
            printLine(fmt::format("  {} {}:{}, in {}", finding.rule == "step-failed" ? "raised at" : "look at",
                                  first.file, first.line, first.function));
        }
        if (!finding.source.empty()) printLine("  called from " + finding.source);
    }
}

void printJudgement(const Verdict& verdict, int64_t steps) {
    printFindings(verdict);
    const std::string summary =
        verdict.findings.empty() ? describeNoFindings(verdict, steps) : describeCoverage(verdict);
    if (!summary.empty()) printLine(summary);
    std::ranges::for_each(describeScope(withFlags(verdict)), printLine);
}

}  // namespace genscope::cli
