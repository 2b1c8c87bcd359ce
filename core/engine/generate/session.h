#pragma once

#include "core/engine/generate/checkpoints.h"
#include "core/engine/generate/reference.h"
#include "core/target/target.h"
#include "core/trace/reader.h"
#include "core/trace/writer.h"

namespace genscope {

using StateDigests = std::vector<std::vector<Digest>>;  // for each state in order, of each row

/// A loop and the trace that it writes, through which it can go back to any step and branch off.
class Session {
public:
    /// An older file at `trace` lasts until the first step, or `openTrace`. Going back needs a trace, and is quick only
    /// with a budget for checkpoints.
    Session(std::shared_ptr<const LoadedModel> model, const RunOptions& options, std::optional<Path> trace = {},
            int64_t checkpointBytes = 0);

    void openTrace();
    /// Takes over all the branches of another trace. For a session that has made no step.
    void adopt(const Path& source, const Progress& progress = {});

    Loop& loop() { return loop_; }
    const LoadedModel& model() const { return loop_.model(); }
    int64_t checkpointBytes() const { return checkpoints_.bytes(); }
    Place place() const { return {branch_, loop_.state().steps - 1}; }

    /// With a label, or where a later step exists already, this one starts a branch.
    StepResult step(const Tampering& tampering = {}, const Progress& progress = {}, const std::string& label = "",
                    const PassObserver& probe = {});
    /// See `Loop::repeat`.
    StepResult repeat(const StepRecord& recorded, const Path& source, Loop::Repeat how);

    /// From a checkpoint and by replay. Input that was appended and not yet fed is dropped.
    void goTo(Place target, const Progress& progress = {});
    /// Runs the step again, unrecorded, for `probe` to look at. The session is then just after it.
    void revisit(Place target, const PassObserver& probe, const Progress& progress = {});
    /// From now on `verify` holds its steps to a cache-free pass. Before the first step, and only with a trace.
    void setReference(bool isTimed) {
        budget_.emplace(isTimed);
        verifies_ = !isTimed;
    }
    /// Whether so many steps wait that a pass, which costs the whole sequence, is worth its time.
    bool isReferenceDue() const;
    /// Stores the gaps of this branch's steps that have none. Gives all of the branch's.
    std::vector<ReferenceGap> verify(const Progress& progress = {});
    /// The trace, as far as this branch has been written.
    const TraceReader& trace() { return reader(branch_); }

    void attach(Place target, const Attached& row, std::span<const int64_t> tokens = {});

    /// The segments appended just before the latest step.
    const std::vector<Segment>& lastSegments() const { return lastSegments_; }
    /// The requests that it was the first to serve.
    const std::vector<Request>& lastRequests() const { return lastRequests_; }

private:
    void write(StepRecord& record, const std::string& label);
    void replay(int64_t step, Loop::Hooks hooks);
    /// Ends a move to that step of the reader's branch.
    void arriveAt(int64_t step);
    const TraceReader& reader(int64_t branch);

    Loop loop_;
    Checkpoints checkpoints_;
    std::optional<Path> tracePath_;
    std::unique_ptr<TraceWriter> writer_;
    std::unique_ptr<TraceReader> reader_;
    std::map<int64_t, int64_t> lengths_{{0, 0}};  // of each branch, in steps
    std::optional<ReferenceBudget> budget_;
    bool verifies_ = false;   // the reference was asked for by name
    int64_t unverified_ = 0;  // steps taken since `verify`
    int64_t branch_ = 0;
    int64_t segmentsWritten_ = 0;
    bool isMidStep_ = false;  // something threw, so the loop is not exactly at `place()`
    std::vector<Segment> lastSegments_;
    std::vector<Request> lastRequests_;
    /// What a replayed step left in each state, where that is not what the trace says: another machine rounds
    /// otherwise.
    std::map<Place, StateDigests> rebuilt_;
    StateDigests rebuiltHere_;  // those that the next step starts from
};

}  // namespace genscope
