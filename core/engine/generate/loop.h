#pragma once

#include "core/engine/generate/loaded_model.h"
#include "core/engine/generate/slices.h"

namespace genscope {

struct StepResult {
    StepRecord record;
    std::vector<float> logits;  // [rows, vocabulary]; empty if the step failed
};

/// The generation loop: plan, tamper, forward, record, a step at a time. It knows nothing of trace files.
class Loop {
public:
    /// All that the loop remembers, its cache aside.
    struct State {
        struct Row {
            int64_t produced = 0;
            bool stopped = false;
        };

        Sequence sequence;
        std::vector<Row> rows;
        int64_t steps = 0;
        int64_t taken = 0;  // how much of the padded sequence the cache has been fed
        int64_t cacheNumber = 0;
        std::vector<int64_t> cachedPadding;  // the layout of the rows that the cache holds
        bool restarted = false;
        IntArray lastPositions;
    };

    struct Hooks {
        Progress progress;
        /// Gets the record before the step takes effect. If it throws, the step never happened.
        std::function<void(StepRecord&)> keep;
        PassObserver probe;
    };

    Loop(std::shared_ptr<const LoadedModel> model, const RunOptions& options);

    const LoadedModel& model() const { return *model_; }
    const std::shared_ptr<const LoadedModel>& sharedModel() const { return model_; }
    const State& state() const { return state_; }
    const Cache& cache() const { return cache_; }
    const RunOptions& options() const { return options_; }
    /// From the next step on. The kind of cache stays.
    void setOptions(const RunOptions& options);
    /// For tests, whose models have short contexts.
    void setSliceLength(int64_t positions) { sliceLength_ = positions; }

    /// Adds input to a row, at any time, and lets that row go on if it had stopped. Text is tokenized here.
    /// Either all the segments are taken or, with an `InputError`, none.
    void append(std::vector<Segment> segments);

    /// Gives the rows that had not ended before the last step a new allowance of tokens.
    void resume();
    void markRestart() { state_.restarted = true; }

    /// Whether every row has stopped.
    bool finished() const;

    /// A forward call that throws is recorded as a failed step, and leaves the cache as it was.
    StepResult step(const Tampering& tampering, const Hooks& hooks);

    enum class Repeat : std::uint8_t {
        Faithfully,  // the same tokens are chosen, and a failed step is only copied
        Afresh,      // the choices are made again, and a failed step is tried again
    };
    /// Runs a recorded step again, with its fault and edits. Throws `InputError`, naming `source`, if it cannot follow.
    StepResult repeat(const StepRecord& recorded, const Path& source, Repeat how, const Hooks& hooks);

    /// Goes back to where the cache was when `snapshot` was taken. Without one, it empties the cache.
    void restore(State state, const Cache::Snapshot* snapshot);

private:
    struct Attempt : StepResult {
        bool ignoresEos = false;
        bool ignoresTemperature = false;
        std::map<int64_t, int64_t> forcedTokens;
        IntArray callersPositions;
    };

    void prepareCache();
    Attempt attempt(int64_t end, const Tampering& tampering, const Hooks& hooks);
    bool forwardSliced(const PendingStep& pending, Attempt& attempt, const Hooks& hooks);
    void forward(const StepPlan& plan, Attempt& attempt, const Hooks& hooks);
    void choose(Attempt& attempt, int64_t row, Sampling sampling) const;
    StepResult conclude(Attempt attempt, const Hooks& hooks);

    std::shared_ptr<const LoadedModel> model_;
    RunOptions options_;
    int64_t sliceLength_ = kSliceLength;
    State state_;
    Cache cache_;
    Workspace workspace_;
};

}  // namespace genscope
