#pragma once

#include <functional>

#include "core/charts/occupancy.h"
#include "core/charts/run_index.h"
#include "core/check/rule.h"
#include "core/trace/reader.h"

namespace genscope {

/// How many steps back the views that need full records look.
inline constexpr int64_t kHistorySteps = 128;

/// The same step in another process of a distributed run.
struct RankStep {
    std::shared_ptr<const TraceReader> trace;
    std::shared_ptr<const StepRecord> record;  // null if that rank did not get so far
};

/// What every view shows: one step of a trace, and what is selected in it. Nothing here throws.
struct Moment {
    std::shared_ptr<const TraceReader> trace;
    std::shared_ptr<const StepRecord> record;  // null before the first step
    std::shared_ptr<const Verdict> verdict = std::make_shared<Verdict>();
    std::shared_ptr<const RunIndex> runIndex = std::make_shared<RunIndex>();
    std::shared_ptr<const Occupancy> occupancy = std::make_shared<Occupancy>();
    std::shared_ptr<const Verdict> runVerdict = verdict;  // of all the run's branches and processes
    std::optional<int64_t> request;       // of an inference server, which the trace and the record then show alone
    std::shared_ptr<const Moment> whole;  // and then the same step with all of its requests
    std::vector<RankStep> otherRanks;
    std::function<std::string(int64_t)> spell;  // for tokens that the trace does not mention
    int64_t row = 0;
    int64_t layer = 0;
    int64_t head = 0;
    std::shared_ptr<const std::map<int64_t, std::string>> notes = std::make_shared<std::map<int64_t, std::string>>();
    std::string pickedRule;  // of the finding that the user last went to
    std::string whyNoStep = "Drop a model or a trace on the window.";

    int64_t step() const { return record ? record->step : -1; }
    const Moment& all() const { return whole ? *whole : *this; }
    /// Needs a trace.
    const ModelInfo& model() const { return trace->model(record ? record->model : 0); }

    /// The selected layer if it suits, or else the nearest that does.
    std::optional<int64_t> nearestLayer(bool recurrent) const;

    /// This step and those before it on the same cache, oldest first, as far as they are loaded.
    std::vector<std::shared_ptr<const StepRecord>> history() const;

    /// The selected row's padding, over the whole cache.
    Runs padding() const;

    /// The token as it can be shown, or its id.
    std::string tokenText(int64_t id, int64_t modelId = 0) const;
    /// `"fox" (prompt)`, `embedding row`, `padding`
    std::string describeFedAt(const StepOutline& outline, int64_t index) const;

    /// The findings that cover this step and that the view can show. The picked one is first.
    std::vector<const Finding*> findingsFor(RuleView view) const;
    /// Those of the picked finding, and then of the view's others, that lie in this step and row.
    std::vector<const Mark*> marksFor(RuleView view) const;
};

}  // namespace genscope
