#pragma once

#include "core/generate/loaded_model.h"
#include "core/generate/plan.h"
#include "core/trace/writer.h"

namespace genscope {

struct StepResult {
    StepRecord record;
    std::vector<float> logits;  // [rows, vocabulary]; empty if the step failed
};

/// One generation: plan, forward, record, a step at a time.
class Session {
public:
    /// Writes each step to `trace`, if there is one. An older file there lasts until the first step, or `openTrace`.
    Session(std::shared_ptr<const LoadedModel> model, const RunOptions& options, std::optional<Path> trace = {});

    void openTrace();

    const LoadedModel& model() const { return *model_; }
    const Sequence& sequence() const { return sequence_; }
    const RunOptions& options() const { return options_; }
    /// From the next step on. The kind of cache stays.
    void setOptions(const RunOptions& options);

    /// Adds input to a row, at any time, and lets that row go on if it had stopped. Text is tokenized here.
    /// Either all the segments are taken or, with an `InputError`, none.
    void append(std::vector<Segment> segments);

    /// Gives the rows that had not ended before the last step a new allowance of tokens.
    void resume();

    /// Whether every row has stopped.
    bool finished() const;

    /// A forward call that throws is recorded as a failed step, and leaves the cache as it was.
    StepResult step(const Progress& progress = {});

    /// Runs a recorded step again: the same stretch of the sequence, and the same choices. A failed one is only copied.
    StepResult repeat(const StepRecord& recorded, const Path& source);

private:
    struct Row {
        int64_t produced = 0;
        bool stopped = false;
    };

    void prepareCache();
    StepResult forward(int64_t end, const Progress& progress);
    void choose(StepResult& result) const;
    void conclude(const StepRecord& record, bool reachedEnd);
    void write(const StepRecord& record);

    std::shared_ptr<const LoadedModel> model_;
    RunOptions options_;
    std::optional<Path> tracePath_;
    std::unique_ptr<TraceWriter> writer_;
    Sequence sequence_;
    std::vector<Row> rows_;
    size_t segmentsWritten_ = 0;
    int64_t stepCount_ = 0;

    Cache cache_;
    int64_t cacheNumber_ = 0;
    std::vector<int64_t> cachedPadding_;  // the layout of the rows that the cache holds
    Workspace workspace_;
};

}  // namespace genscope
