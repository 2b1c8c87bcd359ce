#include "core/report/report.h"

#include <zip.h>

#include "core/base/scratch.h"
#include "core/check/checker.h"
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

}  // namespace

void writeReport(const TraceReader& trace, const Verdict& verdict, const Path& target, const ReportOptions& options,
                 const Progress& progress) {
    const bool zips = target.extension() == ".zip";
    if (!zips && target.extension() != ".md") throw InputError(target, "a report's name ends in .md or .zip");
    if (trace.steps().empty()) throw InputError(trace.path(), "the trace has no steps");
    if (isTraceFile(target)) throw InputError(target, "it is a trace, so it is left alone; choose another name");
    const ScratchFolder scratch;
    const Path attached = scratch.path() / kTraceName;
    std::string markdown;
    if (options.redact) {
        // The report is made from the redacted file, so that it cannot say more than that does.
        writeRedacted(trace, verdict, attached, progress);
        const TraceReader redacted(attached);
        markdown = markdownReport(redacted, checkTrace(redacted), kTraceName);
    } else {
        markdown = markdownReport(trace, verdict, zips ? kTraceName : trace.path().filename().string());
        if (zips) trace.exportTo(attached);
    }
    if (!zips) {
        replaceFile(target, {markdown});
        return;
    }
    std::vector<std::pair<std::string, std::string>> files{{"report.md", markdown}};
    if (!options.redact) files.insert(files.end(), options.pictures.begin(), options.pictures.end());
    writeZip(target, attached, files);
}

}  // namespace genscope
