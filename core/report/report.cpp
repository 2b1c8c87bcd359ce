#include "core/report/report.h"

#include <algorithm>

#include <zip.h>

#include "core/base/scratch.h"
#include "core/check/checker.h"
#include "core/report/cut_out.h"
#include "core/report/html.h"
#include "core/report/markdown.h"
#include "core/report/redact.h"

namespace genscope {
namespace {

constexpr const char* kTraceName = "trace.gstrace";

/// libzip writes beside the target, and renames when it closes.
void writeZip(const Path& target, const Path& trace, const std::vector<std::pair<std::string, std::string>>& files) {
    int code = 0;
    const auto failBecause = [&](zip_error_t* error) {
        throw InputError(target, std::string("it cannot be written: ") + zip_error_strerror(error));
    };
    std::unique_ptr<zip_t, void (*)(zip_t*)> archive(zip_open(target.c_str(), ZIP_CREATE | ZIP_TRUNCATE, &code),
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
    add(kTraceName, zip_source_file(archive.get(), trace.c_str(), 0, 0));
    if (zip_close(archive.get()) != 0) failBecause(zip_get_error(archive.get()));
    std::ignore = archive.release();
}

/// The trace and the verdict that may be passed on. A report is made from these, so that it cannot say more.
class SharedEvidence {
public:
    SharedEvidence(const TraceReader& whole, Verdict judged, const ReportOptions& options, const Progress& progress)
        : trace(&whole), verdict(std::move(judged)) {
        whole.requireSteps();
        const bool isServed = std::ranges::any_of(whole.steps(), &StepOutline::isServed);
        if (isServed || (options.request && whole.session().keeps != kSomeRequests)) {
            writeCutOut(*trace, verdict, options.request, scratch_.path() / "cut.gstrace", progress);
            open("cut.gstrace");
        }
        if (options.redact) {
            writeRedacted(*trace, verdict, scratch_.path() / "redacted.gstrace", progress);
            open("redacted.gstrace");
        }
    }

    /// The user's own trace may have a log beside it, or a writer.
    Path asOneFile() const {
        if (made_) return made_->path();
        trace->exportTo(scratch_.path() / kTraceName);
        return scratch_.path() / kTraceName;
    }

    const TraceReader* trace;
    Verdict verdict;

private:
    void open(const char* name) {
        trace = &made_.emplace(scratch_.path() / name);
        verdict = checkTrace(*trace);
    }

    ScratchFolder scratch_;
    std::optional<TraceReader> made_;
};

}  // namespace

std::string reportAsMarkdown(const TraceReader& trace, const Verdict& verdict, const ReportOptions& options) {
    const SharedEvidence told(trace, verdict, options, {});
    return markdownReport({*told.trace, told.verdict, kTraceName});
}

void writeReport(const TraceReader& trace, const Verdict& verdict, const Path& target, const ReportOptions& options,
                 const Progress& progress) {
    const std::string ending = target.extension();
    const bool zips = ending == ".zip";
    if (!isReportName(target)) throw InputError(target, "a report's name ends in .md, .html or .zip");
    if (isTraceFile(target)) throw InputError(target, "it is a trace, so it is left alone; choose another name");
    const bool redacted = options.redact;
    const SharedEvidence told(trace, verdict, options, progress);
    const Contents contents(*told.trace, told.verdict,
                            zips || redacted ? kTraceName : trace.path().filename().string());
    if (!zips) {
        replaceFile(target, {ending == ".md" ? markdownReport(contents) : htmlReport(contents)});
        return;
    }
    std::vector<std::pair<std::string, std::string>> files;
    for (const Contents::View& view : contents.views) {
        for (size_t index = 0; index < view.pictures.size() && !redacted; ++index)
            files.emplace_back(view.name + (index > 0 ? "-" + std::to_string(index + 1) : "") + ".svg",
                               view.pictures[index]);
    }
    std::vector<std::string> pictures(files.size());
    std::ranges::transform(files, pictures.begin(), [](const auto& file) { return file.first; });
    if (!redacted) files.insert(files.end(), options.pictures.begin(), options.pictures.end());
    if (!redacted) files.emplace_back("report.html", htmlReport(contents));
    files.emplace(files.begin(), "report.md", markdownReport(contents, pictures));
    writeZip(target, told.asOneFile(), files);
}

bool isReportName(const Path& file) {
    return file.extension() == ".md" || file.extension() == ".html" || file.extension() == ".zip";
}

}  // namespace genscope
