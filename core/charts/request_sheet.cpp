#include "core/charts/request_sheet.h"

#include <algorithm>

#include <fmt/format.h>

#include "core/base/strings.h"
#include "core/trace/describe.h"

namespace genscope {
namespace {

constexpr int64_t kShownAtEachEnd = 48;
constexpr int64_t kShownAtParting = 8;

/// Long runs of one token are counted, and the middle of a long text is left out.
std::string spell(const Moment& moment, int64_t model, std::span<const int64_t> ids, const Runs& padding = {}) {
    std::vector<std::string> parts;
    for (int64_t index = 0, end = 0; index < std::ssize(ids); index = end) {
        const bool isPad = holds(padding, index);
        for (end = index + 1; end < std::ssize(ids) && ids[end] == ids[index] && holds(padding, end) == isPad;) ++end;
        const int64_t count = end - index;
        if (isPad || ids[index] == kNoToken) {
            const char* noun = isPad ? "pad" : moment.trace->session().redacted ? "position" : "embedding row";
            parts.push_back(fmt::format("[{}]", countOf(count, noun)));
            continue;
        }
        std::string text = moment.tokenText(ids[index], model);
        if (text == fmt::format("#{}", ids[index])) text.insert(0, " ");
        if (count > 3) parts.push_back(fmt::format("[{} × {}]", text, count));
        parts.insert(parts.end(), count > 3 ? 0 : count, text);
    }
    if (std::ssize(parts) > 2 * kShownAtEachEnd) {
        parts.erase(parts.begin() + kShownAtEachEnd + 1, parts.end() - kShownAtEachEnd);
        parts[kShownAtEachEnd] = " […] ";
    }
    const std::string text = fmt::format("{}", fmt::join(parts, ""));
    return text.starts_with(" #") ? text.substr(1) : text;
}

std::string labelOf(const char* noun, size_t row, size_t rows) {
    return rows > 1 ? fmt::format("{} {}", noun, row) : noun;
}

/// Those that were given or say how it chose, or else all the others.
std::string settingsOf(const Request& request, bool areMain) {
    std::vector<std::string> parts;
    for (const auto& [name, value] : request.settings) {
        const auto given = request.given.find(name);
        const bool isGiven = given != request.given.end() && given->second != "None";
        const bool isMain =
            isGiven || name == "mode" || name == "processors" || name == "criteria" || name == "eos_token_id";
        if (isMain == areMain && !value.empty() && value != "None")
            parts.push_back(fmt::format("{}={}{}", name, value,
                                        isGiven && given->second != value ? " (given " + given->second + ")" : ""));
    }
    if (areMain && request.maxNewTokens && !request.settings.contains("max_new_tokens"))
        parts.push_back(fmt::format("max_new_tokens={}", *request.maxNewTokens));
    return fmt::format("{}", fmt::join(parts, ", "));
}

std::string whyStopped(const Request& request, const RequestResult& result, std::span<const int64_t> ids, int64_t row) {
    const auto stop = result.stops.find(row);
    const std::string told =
        stop == result.stops.end() || request.returned.size() > result.stops.size() ? "" : stop->second;
    if (result.failed) return "a step failed";
    if (told == "eos" || (!ids.empty() && std::ranges::count(request.eosIds, ids.back()) > 0)) return "at its EOS";
    if (told == "length" || std::ssize(ids) == request.maxNewTokens) return "at its token limit";
    if (!told.empty()) return "by a stopping criterion";
    if (!request.name.empty()) return "not known: the server does not say";
    return request.inferred ? "not known: the loop is the program's own" : "it has not stopped";
}

/// The prompt around the position at which the cache has something else.
RequestLine partingOf(const Moment& moment, const Request& request, const Finding& finding, int64_t model) {
    const Mark& mark = finding.marks[0];
    const int64_t rows = moment.trace->steps()[finding.step].rows;
    const Prompt& prompt =
        request.prompts[std::clamp<int64_t>(mark.row, 0, rows - 1) * std::ssize(request.prompts) / rows];
    const std::span<const int64_t> ids = prompt.ids;
    const int64_t index = std::clamp<int64_t>(mark.slot.value_or(0) - prompt.past, 0, std::ssize(ids));
    return {fmt::format("parts at {}", mark.slot.value_or(0)),
            fmt::format("{} ▶ {}   Due: {}. Found: {}.",
                        spell(moment, model, ids.first(index).last(std::min(index, kShownAtParting))),
                        spell(moment, model, ids.subspan(index, std::min(std::ssize(ids) - index, kShownAtParting))),
                        mark.expected, mark.seen),
            &finding};
}

}  // namespace

RequestLine headingOf(const Moment& moment, const Request& request) {
    const RequestResult result = moment.runIndex->resultOf(request);
    const auto& findings = moment.verdict->findings;
    const auto first = std::ranges::find(findings, request.id, &Finding::request);
    const int64_t length = request.prompts.empty() ? 0 : std::ssize(request.prompts[0].ids);
    return {fmt::format("request {}", request.id),
            fmt::format("{}, a prompt of {}{}{}", describePlace({.step = request.step, .lastStep = result.lastStep}),
                        countOf(length, "position"),
                        request.prompts.size() > 1 ? fmt::format(" in {} rows", request.prompts.size()) : "",
                        request.inferred ? ", inferred from the steps" : ""),
            first == findings.end() ? nullptr : &*first};
}

std::vector<RequestLine> linesOf(const Moment& moment, const Request& request) {
    const RequestResult result = moment.runIndex->resultOf(request);
    std::vector<RequestLine> lines;
    if (!request.name.empty()) lines.push_back({"name", printable(request.name)});
    for (size_t row = 0; row < request.prompts.size(); ++row) {
        const Prompt& prompt = request.prompts[row];
        lines.push_back({labelOf("prompt", row, request.prompts.size()),
                         (prompt.past > 0 ? fmt::format("[{} in the cache] ", prompt.past) : "") +
                             spell(moment, result.model, prompt.ids, prompt.padding)});
    }
    for (const Finding& finding : moment.verdict->findings) {
        if (finding.request != request.id || !finding.follows.empty()) continue;
        const bool parts = finding.rule == "input-continuity" && !finding.marks.empty() && !request.prompts.empty() &&
                           finding.step == request.step && finding.step < std::ssize(moment.trace->steps());
        lines.push_back(parts ? partingOf(moment, request, finding, result.model)
                              : RequestLine{finding.rule, messageOf(finding), &finding});
    }
    for (const RequestAttachment& attachment : request.attachments) {
        std::string kind = attachment.kind.empty() ? "input" : attachment.kind;
        std::ranges::replace(kind, '_', ' ');
        lines.push_back(
            {kind, attachment.name + (attachment.shape.empty() ? "" : " " + formatShape(attachment.shape))});
    }
    if (std::string settings = settingsOf(request, true); !settings.empty())
        lines.push_back({"settings", std::move(settings)});
    auto outputs = request.returned.empty() ? result.generated : std::map<int64_t, std::vector<int64_t>>();
    for (const auto& ids : request.returned) outputs[std::ssize(outputs)] = ids;
    if (outputs.empty() && result.failed) lines.push_back({"stopped", "a step failed"});
    for (const auto& [row, ids] : outputs) {
        lines.push_back({labelOf("output", row, outputs.size()), spell(moment, result.model, ids)});
        lines.push_back({"stopped", whyStopped(request, result, ids, row)});
    }
    if (!request.source.empty()) lines.push_back({"called from", request.source});
    if (std::string rest = settingsOf(request, false); !rest.empty()) lines.push_back({"defaults", std::move(rest)});
    return lines;
}

}  // namespace genscope
