#pragma once

#include "core/base/scratch.h"
#include "core/io/outputs.h"
#include "core/report/contents.h"
#include "core/session/comparison.h"
#include "core/session/verdict.h"

namespace genscope {

struct ReportOptions {
    bool redact = false;
    /// With every request and branch, and the whole script. Secrets are masked all the same.
    bool full = false;
    /// Otherwise the report is about that of the first finding.
    std::optional<int64_t> request;
    /// Of another run with this one. A redacted report leaves it out.
    std::shared_ptr<const Explanation> comparison;
    /// That the views show, and that the trace opens at. Otherwise it is the first finding's.
    std::optional<int64_t> step;
};

/// A bug report. It is made from a copy of the trace that holds only what may be passed on, so it cannot say more.
class Report {
public:
    /// Names and PNG bytes.
    using Pictures = std::vector<std::pair<std::string, std::string>>;

    /// It is about the run's first trace and its branch, unless the run's errors all lie elsewhere.
    Report(RunJudge& run, const ReportOptions& options, const Progress& progress = {});

    /// That of the whole run, of which the report may tell only a part.
    const Verdict& verdict() const { return ofRun_; }
    /// Sentences that say what is in it, for whoever is about to post it.
    const std::vector<std::string>& holds() const { return holds_; }
    /// Whether its trace has every step of the run.
    bool isWhole() const { return isWhole_; }

    /// The user's own words, which it opens with.
    void describe(const std::string& description);

    std::string markdown() const;
    /// Markdown, a page, or a zip of both with pictures and the trace, by the ending of `target`. An older file there
    /// is replaced only once the new one is whole. `pictures` of the window go in only if they can show no more.
    void write(const Path& target, const Pictures& pictures = {}) const;

private:
    Contents contents(const std::string& traceName) const;

    ScratchFolder scratch_;
    std::string traceName_;
    std::string description_;
    Verdict ofRun_;
    std::optional<RunJudge> shared_;  // of the copy
    Verdict told_;
    std::vector<std::string> holds_;
    std::optional<ComparisonContents> comparison_;
    bool isWhole_ = true;
    bool mayShowWindow_ = false;
};

/// The second side's report, which opens with the comparison.
void writeComparisonReport(const Compared& compared, const ComparedSide& second, const Path& target);

inline constexpr const char* kNoReportName = "a report's name ends in .md, .html or .zip";

/// By the ending of its name; nothing if that is not a report's.
std::optional<OutputKind> kindOfReport(const Path& file);

}  // namespace genscope
