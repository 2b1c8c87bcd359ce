#include "core/report/contents.h"

#include <algorithm>
#include <cctype>

#include <fmt/format.h>

#include "core/base/shell.h"
#include "core/base/strings.h"
#include "core/charts/request_sheet.h"
#include "core/check/checker.h"
#include "core/report/svg.h"
#include "core/trace/cut.h"
#include "core/trace/secrets.h"

namespace genscope {
namespace {

using Lines = std::vector<Contents::Line>;

constexpr size_t kMostListed = 20;

Lines setUpOf(const TraceReader& trace) {
    const SessionInfo& session = trace.session();
    Lines lines;
    for (const auto& [id, model] : trace.models()) {
        lines.push_back({"Model", model.name, describeModel(model)});
        std::vector<std::string> devices;
        for (const DeviceInfo& device : model.devices)
            devices.push_back(device.name + (device.description.empty() ? "" : " (" + device.description + ")"));
        lines.push_back({"Devices", "", fmt::format("{}", fmt::join(devices, ", "))});
    }
    std::vector<std::string> versions;
    for (const auto& [name, version] : session.versions) versions.push_back(fmt::format("{} {}", name, version));
    lines.push_back({"Versions", "", fmt::format("{}", fmt::join(versions, ", "))});
    if (session.writer == "genscope") lines.push_back({"Options", describeOptions(session)});
    if (!session.command.empty()) lines.push_back({"Program", session.command});
    lines.push_back({"Steps", "",
                     trace.steps().first() == 0 ? std::to_string(trace.steps().size())
                                                : formatRuns(Runs{trace.steps().numbers()})});
    return lines;
}

/// Goes through all the steps, for what was done to them on purpose and for what each request got.
void survey(const TraceReader& trace, RunIndex& runIndex, Occupancy& occupancy, Lines& tampering) {
    std::string fault;
    for (const StepOutline& outline : trace.steps()) {
        const auto step = trace.recordOrStandIn(outline.step);
        runIndex.add(*step);
        occupancy.add(*step);
        for (const SequenceRecord& each : step->sequences) {
            if (step->isServed && each.request) runIndex.add(cutStep(*step, {*each.request}));
        }
        if (tampering.size() >= kMostListed) continue;
        if (std::exchange(fault, step->fault) != step->fault && !fault.empty())
            tampering.push_back({"The fault", fault, fmt::format("was switched on at step {}", step->step)});
        for (const std::string& edit : step->edits)
            tampering.push_back({"The edit", edit, fmt::format("was made by hand at step {}", step->step)});
    }
}

Lines ownExchange(const TraceReader& trace) {
    Lines lines;
    const std::vector<PlacedSegment> segments = trace.segments();
    for (const PlacedSegment& placed : std::span(segments).first(std::min(kMostListed, segments.size())))
        lines.push_back(
            {fmt::format("row {}, before step {}", placed.segment.row, placed.step), describeSegment(placed.segment)});
    const auto rows = chosenByRow(trace.steps().all());
    for (size_t row = 0; row < std::min(kMostListed, rows.size()); ++row) {
        if (rows[row].empty()) continue;
        const auto output = textOf(rows[row], [&](int64_t id) { return trace.piece(0, id); });
        lines.push_back(
            {fmt::format("row {}, output", row), output.value_or(fmt::format("{}", fmt::join(rows[row], ",")))});
    }
    return lines;
}

/// The requests around the one that went wrong.
Lines recordedExchange(const Moment& moment, const Finding* first) {
    constexpr int64_t kEarlier = 2;
    constexpr int64_t kMostRequests = 4;
    const std::vector<Request> requests = moment.trace->requests();
    const auto wrong = std::ranges::find(requests, first != nullptr ? first->request : std::nullopt, &Request::id);
    const int64_t begin = wrong == requests.end() ? 0 : std::max<int64_t>(wrong - requests.begin() - kEarlier, 0);
    Lines lines;
    for (const Request& request :
         std::span(requests).subspan(begin).first(std::min(kMostRequests, std::ssize(requests) - begin))) {
        const std::vector<RequestLine> sheet = linesOf(moment, request);
        for (const RequestLine& line : std::span(sheet).first(std::min(kMostListed, sheet.size()))) {
            if (line.finding == nullptr && line.label != "defaults")
                lines.push_back({fmt::format("request {}, {}", request.id, line.label), line.text});
        }
    }
    return lines;
}

Contents::View viewOf(const char* name, const std::vector<Chart>& charts) {
    Contents::View view{name};
    for (const Chart& chart : charts) {
        if (chart.whyEmpty.empty()) view.pictures.push_back(svgOf(chart));
    }
    if (view.pictures.empty() && !charts.empty()) view.whyEmpty = charts[0].whyEmpty;
    return view;
}

/// The views draw only on the earlier steps that are at hand.
void goTo(Moment& moment, int64_t step) {
    for (int64_t earlier = std::max(step - kHistorySteps + 1, moment.trace->steps().first()); earlier <= step;
         ++earlier)
        moment.record = moment.trace->recordOrStandIn(earlier);
}

/// Of an inference server: the finding's request, or else the step's first.
Moment aloneAt(const Moment& whole, const Finding* finding) {
    const auto& sequences = whole.record->sequences;
    const auto found =
        std::ranges::find(sequences, finding != nullptr ? finding->request : std::nullopt, &SequenceRecord::request);
    Moment alone = whole;
    alone.whole = std::make_shared<Moment>(whole);
    alone.request = (found != sequences.end() ? *found : sequences[0]).request;
    alone.trace = std::make_shared<TraceReader>(whole.trace->path(), whole.trace->branch(), alone.request);
    alone.verdict = std::make_shared<Verdict>(verdictOn(*whole.verdict, {alone.request.value_or(0)}));
    goTo(alone, whole.step());
    return alone;
}

std::string commandsOf(const TraceReader& trace, const std::string& traceName) {
    const std::string file = shellWord(traceName.starts_with('-') ? "./" + traceName : traceName);
    std::string looking = fmt::format("genscope {0}\ngenscope-cli check {0}\n", file);
    const SessionInfo& session = trace.session();
    if (session.holdsSequence) {
        const ModelInfo& model = trace.model();
        return looking + fmt::format("genscope-cli replay {}{}{}\n", file,
                                     model.path.empty() ? "" : " --model " + shellWord(model.name),
                                     trace.branch() == 0 ? "" : fmt::format(" --branch {}", trace.branch()));
    }
    if (session.command.empty()) return looking;
    // A stranger's trace chooses none of the words but the program's own.
    std::vector<std::string> words{"python"};
    if (session.ranks) words = {"torchrun", "--nproc-per-node", std::to_string(*session.ranks)};
    words.insert(words.end(), {"-m", "genscope", "record"});
    if (session.verifies) words.emplace_back("--verify");
    std::ranges::copy_if(session.options, std::back_inserter(words), [](const std::string& option) {
        return option == "--no-verify" || option == "--no-compiled" || option == "--check" ||
               option.starts_with("--require=") || option.starts_with("--max-size=") || option.starts_with("--model=");
    });
    words.insert(words.end(), {"-o", "again-" + Path(traceName).replace_extension(".gstrace").string()});
    const std::vector<std::string> program = splitCommand(session.command);
    if (!program.empty() && program[0].starts_with('-') && program[0] != "-m") words.emplace_back("--");
    words.insert(words.end(), program.begin(), program.end());
    return looking + joinCommand(words) + "\n";
}

}  // namespace

Contents::Contents(const TraceReader& from, const Verdict& own, const Verdict& judged, std::vector<std::string> held,
                   const std::string& traceName, const Viewpoint& viewpoint)
    : trace(from),
      verdict(judged),
      setUp(setUpOf(from)),
      commands(commandsOf(from, traceName)),
      holds(std::move(held)) {
    if (const Range lines = linesHeld(from.session().script); lines.size() > 0) {
        scriptHeading = fmt::format("Lines {}–{} of the script", lines.begin, lines.end - 1);
        script = from.session().script.substr(lines.begin - 1);
    }
    first = leadingFinding(own);
    const ReportFocus usual{0, first != nullptr ? first->step : kAllSteps.end};
    step = std::clamp(viewpoint.step.value_or(trace.session().focus.value_or(usual).step), trace.steps().first(),
                      trace.steps().back().step);
    for (const auto& [number, text] : trace.notes()) {
        if (!text.empty() && notes.size() < kMostListed) notes.push_back({fmt::format("step {}", number), text});
    }
    const auto runIndex = std::make_shared<RunIndex>();
    const auto occupancy = std::make_shared<Occupancy>();
    survey(trace, *runIndex, *occupancy, tampering);
    Moment moment{.trace = std::shared_ptr<const TraceReader>(std::shared_ptr<void>(), &trace),
                  .verdict = std::make_shared<Verdict>(own),
                  .runIndex = runIndex,
                  .occupancy = occupancy};
    goTo(moment, step);
    const int64_t layer = viewpoint.layer.value_or(first != nullptr ? first->layer.value_or(0) : 0);
    moment.row =
        std::clamp<int64_t>(viewpoint.row.value_or(first != nullptr ? first->row : 0), 0, moment.record->rows - 1);
    moment.layer = std::max<int64_t>(std::min(layer, std::ssize(moment.model().layers) - 1), 0);
    if (!trace.session().redacted)
        exchange = trace.session().holdsSequence ? ownExchange(trace) : recordedExchange(moment, first);
    // A prompt is spelled from its tokens, which no masking of the trace has reached.
    for (Line& line : exchange) line.quoted = Secrets().masked(line.quoted);
    const bool isServed = moment.record->pool && moment.record->fed > 0;
    if (isServed) moment = aloneAt(moment, first);
    if (moment.record->isStandIn) {
        moment.record = nullptr;
        moment.whyNoStep = "This step cannot be read.";
    }
    views = {viewOf("cache", {cacheChart(moment)}), viewOf("masks", maskCharts(moment)),
             viewOf("state", stateCharts(moment, StateFigure::Norm)), viewOf("placement", {placementChart(moment)})};
    if (isServed)
        views.insert(views.begin(), {viewOf("blocks", blockCharts(moment)), viewOf("lanes", {laneChart(moment)})});
}

std::vector<const Finding*> Contents::listed(size_t most) const {
    std::vector<const Finding*> findings;
    findings.reserve(verdict.findings.size());
    for (const Finding& finding : verdict.findings) findings.push_back(&finding);
    std::ranges::stable_partition(findings, [](const Finding* each) { return isError(*each); });
    findings.resize(std::min(most, findings.size()));
    std::ranges::sort(findings);
    return findings;
}

Range linesHeld(std::string_view script) {
    const size_t first = script.find_first_not_of('\n');
    if (first == std::string_view::npos) return {};
    return {static_cast<int64_t>(first) + 1, std::ranges::count(script, '\n') + (script.ends_with('\n') ? 1 : 2)};
}

}  // namespace genscope
