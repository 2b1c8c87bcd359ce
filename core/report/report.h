#pragma once

#include "core/base/progress.h"
#include "core/trace/reader.h"

namespace genscope {

struct ReportOptions {
    bool redact = false;
    /// Names and PNG bytes. A redacted report leaves them out, as they show tokens and per-head figures.
    std::vector<std::pair<std::string, std::string>> pictures;
    /// Of a serving engine. Otherwise the report is about that of the first finding.
    std::optional<int64_t> request;
};

/// Writes Markdown, a page, or a zip of both with pictures and the trace, by the ending of `target`. An older file
/// there is replaced only once the new one is whole.
void writeReport(const TraceReader& trace, const Verdict& verdict, const Path& target, const ReportOptions& options,
                 const Progress& progress = {});

std::string reportAsMarkdown(const TraceReader& trace, const Verdict& verdict, const ReportOptions& options);

bool isReportName(const Path& file);

}  // namespace genscope
