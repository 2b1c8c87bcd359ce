#pragma once

#include "core/check/checker.h"
#include "core/session/members.h"

/// The one verdict of a whole run, which the command line, the window, reports and Python all ask for.
namespace genscope {

enum class Standing : std::uint8_t {
    Clean,       // all of the run was seen, and no check found an error
    Errors,      // whatever else was or was not seen
    Incomplete,  // no error was found, but not all was seen
};

/// Whether it is of one of these rules, or only follows from one.
bool isAllowed(const Finding& finding, std::span<const std::string> allowed);
/// Errors that are `allowed` do not count.
Standing standingOf(const Verdict& verdict, std::span<const std::string> allowed = {});
/// "clean", "errors" or "incomplete"
const char* nameOf(Standing standing);

/// Judges every branch of every trace of a run. Asked again, it reads only the steps that are new.
class RunJudge {
public:
    using Reference = std::function<std::vector<ReferenceGap>(const TraceReader&)>;

    /// With `onlyTheirBranches`, the given traces' other branches are left out.
    explicit RunJudge(Ranks given, bool onlyTheirBranches = false)
        : members_(std::move(given)), onlyTheirBranches_(onlyTheirBranches) {}

    const Members& members() const { return members_; }
    /// Holds the run to this, in the place of the figures that its traces have.
    void setReference(Reference reference) { reference_ = std::move(reference); }

    /// `ofFirst` is the verdict of the first given trace's own branch, for a caller that has it already.
    Verdict verdict(const Progress& progress = {}, const Verdict* ofFirst = nullptr);
    /// For a run that is still being written.
    void refresh();

    /// The trace and branch that a finding of that verdict lies in.
    std::shared_ptr<TraceReader> traceOf(const Finding& finding) const;
    /// What that verdict found in one of those, with the steps that it shares with its parent.
    const Verdict& verdictOf(const TraceReader& trace) const {
        return lines_.at({trace.path(), trace.branch()}).verdict;
    }
    bool judgesAllBranches() const { return !onlyTheirBranches_; }
    /// Over all branches, of the longest rank and of every other process.
    int64_t stepCount() const;
    /// Throws `InputError` if no trace has any, unless they `mayBeLost` and one says that they were.
    void requireSteps(bool mayBeLost = false) const;

private:
    struct Line {
        std::shared_ptr<TraceReader> trace;
        Checker checker;
        Verdict verdict;
    };

    Line& lineOf(const std::shared_ptr<TraceReader>& member, int64_t branch);
    Verdict judge(Line& line, const Progress& progress) const;

    Members members_;
    bool onlyTheirBranches_;
    Reference reference_;
    std::map<std::pair<Path, int64_t>, Line> lines_;  // by file and branch
};

}  // namespace genscope
