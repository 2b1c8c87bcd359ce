#include "core/report/report.h"

#include <algorithm>

#include <fmt/format.h>
#include <zip.h>

#include "core/base/scratch.h"
#include "core/base/strings.h"
#include "core/check/checker.h"
#include "core/io/file_kind.h"
#include "core/report/cut_out.h"
#include "core/report/html.h"
#include "core/report/markdown.h"
#include "core/report/redact.h"
#include "core/report/trim.h"
#include "core/session/opening.h"
#include "core/trace/codec.h"
#include "core/trace/secrets.h"

namespace genscope {
namespace {

void writeZip(const Path& target, const Path& trace, const Report::Pictures& files) try {
    int code = 0;
    const auto failBecause = [&](zip_error_t* error) {
        throw InputError(target, std::string("it cannot be written: ") + zip_error_strerror(error));
    };
    const Replacement replacement(target);
    replacement.create();
    std::unique_ptr<zip_t, void (*)(zip_t*)> archive(zip_open(replacement.partial().c_str(), ZIP_TRUNCATE, &code),
                                                     zip_discard);
    if (!archive) {
        zip_error_t error;
        zip_error_init_with_code(&error, code);
        const std::unique_ptr<zip_error_t, void (*)(zip_error_t*)> release(&error, zip_error_fini);
        failBecause(&error);
    }
    const auto add = [&](const std::string& name, zip_source_t* source) {
        if (source != nullptr && zip_file_add(archive.get(), name.c_str(), source, ZIP_FL_ENC_UTF_8) >= 0) return;
        zip_source_free(source);
        failBecause(zip_get_error(archive.get()));
    };
    for (const auto& [name, bytes] : files) add(name, zip_source_buffer(archive.get(), bytes.data(), bytes.size(), 0));
    add(kTraceInReport, zip_source_file(archive.get(), trace.c_str(), 0, 0));
    if (zip_close(archive.get()) != 0) failBecause(zip_get_error(archive.get()));
    std::ignore = archive.release();
    replacement.finish();
} catch (const std::system_error& error) {
    throw InputError(target, "it cannot be written: " + error.code().message());
}

bool holdsError(const Verdict& verdict) {
    return standingOf(verdict) == Standing::Errors;
}

std::shared_ptr<TraceReader> subjectOf(const RunJudge& run, const Verdict& verdict, const ReportOptions& options) {
    const auto& first = run.members().first();
    const Verdict& own = run.verdictOf(*first);
    const Finding* leading = leadingFinding(verdict);
    const bool isEnough = holdsError(own) || (!holdsError(verdict) && !own.findings.empty());
    if (leading != nullptr && !options.request && !isEnough) return run.traceOf(*leading);
    const Ranks& all = run.members().all();
    return first->steps().empty() ? *std::ranges::find_if(all, [](const auto& each) { return !each->steps().empty(); })
                                  : first;
}

/// What the run's verdict says of one branch of one trace, and of the run as a whole.
Verdict partOf(const RunJudge& run, const Verdict& verdict, const TraceReader& trace) {
    Verdict part = verdict;
    part.findings = run.verdictOf(trace).findings;
    for (Finding& finding : part.findings) finding.rank = trace.session().rank ? trace.session().rank : finding.rank;
    for (const Finding& finding : verdict.findings) {
        if (finding.rule == "rank-agreement" && !storesVerdict(trace.session()))
            part.findings.insert(std::ranges::lower_bound(part.findings, finding.step, {}, &Finding::step), finding);
    }
    if (holdsError(verdict) && !holdsError(part))
        markIncomplete(part, "the run has an error in a process or branch that is left out");
    return part;
}

/// The engine's requests are the turns of one conversation, and those after the one in question are not needed.
int64_t endOfTurn(const TraceReader& trace, const Verdict& verdict, std::optional<int64_t> asked, int64_t selected) {
    const std::vector<Request> requests = trace.requests();
    const auto own = std::ranges::find(requests, asked, &Request::id);
    if (asked && own == requests.end())
        throw InputError(trace.path(), fmt::format("the trace has no request {}", *asked));
    const Finding* first = leadingFinding(verdict);
    const bool hasError = first != nullptr && isError(*first);
    const int64_t step = std::max(asked ? own->step : -1, first != nullptr && (hasError || !asked) ? first->step : -1);
    int64_t end = std::ssize(trace.steps());
    for (const Request& request : requests)
        end = step >= 0 && request.step > std::max(step, selected) ? std::min(end, request.step) : end;
    return end;
}

/// Around the first finding, or else the first other one that was called from the script itself.
std::string linesAtFault(const SessionInfo& session, const Verdict& verdict, const Secrets& secrets) {
    if (verdict.findings.empty()) return "";
    std::string lines = excerptOf(session, secrets.masked(leadingFinding(verdict)->source));
    for (auto other = verdict.findings.begin(); other != verdict.findings.end() && lines.empty(); ++other)
        lines = excerptOf(session, secrets.masked(other->source));
    return lines;
}

std::string describeRequests(const TraceReader& trace, int64_t others) {
    constexpr size_t kMostNamed = 6;
    std::vector<int64_t> ids;
    for (const Request& request : trace.requests()) ids.push_back(request.id);
    if (ids.empty()) {
        return others == 0 ? "It holds no prompt."
                           : fmt::format(
                                 "It holds no prompt: the run had {}, and none has a finding. Name one to "
                                 "include it.",
                                 countOf(others, "request"));
    }
    const std::string which = ids.size() == 1            ? fmt::format("request {}", ids[0])
                              : ids.size() <= kMostNamed ? fmt::format("requests {}", fmt::join(ids, ", "))
                                                         : countOf(std::ssize(ids), "request");
    return fmt::format("It holds the prompt and the output of {}{}.", which,
                       others > 0 ? ", and not those of the run's " + countOf(others, "other request") : "");
}

std::vector<std::string> describeHeld(const TraceReader& trace, int64_t others, bool isTrimmed) {
    const SessionInfo& session = trace.session();
    if (session.redacted) return {kLeftOut};
    std::vector<std::string> lines{describeRequests(trace, others)};
    if (isTrimmed) lines.emplace_back("The steps of other branches, processes and later turns are left out.");
    const Range script = linesHeld(session.script);
    if (!session.command.empty()) {
        lines.push_back(fmt::format("It holds the program's command, the lines that called the model, and {}.",
                                    script.size() == 0
                                        ? "nothing else of the script"
                                        : fmt::format("lines {}–{} of the script", script.begin, script.end - 1)));
    }
    if (!session.command.empty() && std::ranges::any_of(trace.steps(), &StepOutline::failed))
        lines.emplace_back(
            "It holds the exception, with its statement and the files and functions that it passed through.");
    if (const auto pinned = trace.attachments<SavedTensor>().size(), notes = trace.notes().size(); pinned + notes > 0) {
        lines.push_back(fmt::format("It holds {} and {}.", countOf(static_cast<int64_t>(pinned), "pinned tensor"),
                                    countOf(static_cast<int64_t>(notes), "note")));
    }
    lines.emplace_back(
        "Keys and passwords that genscope recognises are masked as ***, and a home folder is written as ~. Those that "
        "were fed to the model stay in the trace, as tokens.");
    return lines;
}

}  // namespace

Report::Report(RunJudge& run, const ReportOptions& options, const Progress& progress) {
    run.requireSteps();
    ofRun_ = run.verdict(progress);
    const std::shared_ptr<TraceReader> subject = subjectOf(run, ofRun_, options);
    const Verdict part = partOf(run, ofRun_, *subject);
    traceName_ = options.redact ? kTraceInReport : subject->path().filename().string();
    std::shared_ptr<TraceReader> trace = subject;

    const SessionInfo& given = subject->session();
    const bool isServed = std::ranges::any_of(subject->steps(), &StepOutline::isServed);
    const bool hasOthersTraces = run.members().all().size() > 1 || !run.members().missing().empty();
    const bool isChosen = options.request || (options.redact ? isServed : !options.full);
    Involved involved;
    if (!given.holdsSequence && !storesVerdict(given)) {
        if (isChosen) involved = involvedIn(*subject, part, options.request, progress);
        if (involved.others > 0 || hasOthersTraces) {
            writeCutOut(*subject, part, involved, scratch_.path() / "cut.gstrace", progress);
            trace = std::make_shared<TraceReader>(scratch_.path() / "cut.gstrace");
        }
    }
    if (options.redact) {
        writeRedacted(*trace, trace == subject ? part : checkTrace(*trace), scratch_.path() / "redacted.gstrace",
                      progress);
        trace = std::make_shared<TraceReader>(scratch_.path() / "redacted.gstrace");
    }

    const Verdict own = trace == subject ? part : checkTrace(*trace);
    const Finding* first = leadingFinding(own);
    bool isTrimmed = hasOthersTraces || (trace != subject && subject->branches().size() > 1);
    trace->exportTo(scratch_.path() / kTraceInReport, [&](Database& copy) {
        SessionInfo session = trace->session();
        const bool hasStep =
            options.step && subject == run.members().first() && trace->steps().numbers().contains(*options.step);
        const int64_t end = session.holdsSequence && (!options.full || options.request)
                                ? endOfTurn(*trace, own, options.request, hasStep ? *options.step : -1)
                                : std::ssize(trace->steps());
        const int64_t usual = first != nullptr && first->step < end ? first->step : end - 1;
        session.focus = {trace->branch(), hasStep ? *options.step : usual};
        if (!options.full || end < std::ssize(trace->steps())) isTrimmed |= keepOnlyBranch(*trace, end, copy);
        const Secrets secrets(session);
        session.script = secrets.masked(session.script);
        session.command = secrets.maskedCommand(session.command);
        // A server's script may list all the prompts.
        if (!options.full) session.script = isServed ? "" : linesAtFault(session, own, secrets);
        copy.execute("UPDATE session SET info = ?", codec::encode(session).json);
    });
    shared_.emplace(Ranks{openTrace(scratch_.path() / kTraceInReport)}, !run.judgesAllBranches());
    told_ = shared_->verdict(progress);
    if (holdsError(ofRun_) && !holdsError(told_) && told_.complete != false)
        markIncomplete(told_, "the run has an error in steps that are left out");
    holds_ = describeHeld(*shared_->members().first(), involved.others, isTrimmed);
    if (options.comparison && !options.redact) {
        comparison_.emplace(options.comparison);
        holds_.emplace_back(kHoldsComparison);
    }
    isWhole_ = trace == subject && !isTrimmed;
    mayShowWindow_ = isWhole_ && subject == run.members().first();
    shared_->members().disconnect();
}

Contents Report::contents(const std::string& traceName) const {
    const TraceReader& trace = *shared_->members().first();
    Contents contents(trace, shared_->verdictOf(trace), told_, holds_, traceName);
    contents.comparison = comparison_;
    contents.description = description_;
    return contents;
}

void Report::describe(const std::string& description) {
    description_ = Secrets().masked(description);
}

std::string Report::markdown() const {
    return markdownReport(contents(kTraceInReport));
}

void Report::write(const Path& target, const Pictures& pictures) const {
    const std::optional<OutputKind> kind = kindOfReport(target);
    if (!kind) throw InputError(target, kNoReportName);
    const Contents told = contents(kind == OutputKind::Zip ? kTraceInReport : traceName_);
    if (kind != OutputKind::Zip)
        return replaceFile(target, {kind == OutputKind::Markdown ? markdownReport(told) : htmlReport(told)});
    // They show tokens, and figures for each head.
    const bool hasViews = !told.trace.session().redacted;
    Pictures files;
    std::vector<std::string> names;
    for (const Contents::View& view : told.views) {
        for (size_t index = 0; index < view.pictures.size() && hasViews; ++index) {
            names.push_back(view.name + (index > 0 ? "-" + std::to_string(index + 1) : "") + ".svg");
            files.emplace_back(names.back(), view.pictures[index]);
        }
    }
    if (comparison_ && !comparison_->picture.empty())
        files.emplace_back(names.emplace_back("comparison.svg"), comparison_->picture);
    if (mayShowWindow_) files.insert(files.end(), pictures.begin(), pictures.end());
    if (hasViews) files.emplace_back("report.html", htmlReport(told));
    files.emplace(files.begin(), "report.md", markdownReport(told, names));
    writeZip(target, told.trace.path(), files);
}

void writeComparisonReport(const Compared& compared, const ComparedSide& second, const Path& target) {
    const auto told = std::make_shared<const Explanation>(compared.explanation);
    if (!compared.traces[1].empty()) {
        RunJudge run({openTrace(compared.traces[1], second.branch)});
        return Report(run, {.request = told->cause ? told->cause->request : second.request, .comparison = told})
            .write(target);
    }
    const std::optional<OutputKind> kind = kindOfReport(target);
    if (kind == OutputKind::Zip)
        throw InputError(target, "neither was run, so there is no trace to put in a zip. Ask for .md or .html");
    const ComparisonContents contents(told);
    replaceFile(target, {kind == OutputKind::Markdown ? markdownReport(contents) : htmlReport(contents)});
}

std::optional<OutputKind> kindOfReport(const Path& file) {
    if (file.extension() == ".md") return OutputKind::Markdown;
    if (file.extension() == ".html") return OutputKind::Page;
    return file.extension() == ".zip" ? std::optional(OutputKind::Zip) : std::nullopt;
}

}  // namespace genscope
