#pragma once

#include <functional>
#include <set>
#include <span>
#include <string>

#include "core/trace/attaching.h"
#include "core/trace/records.h"
#include "core/trace/trace_file.h"

namespace genscope {

/// Writes a .gstrace a step at a time. A killed writer leaves every finished step.
class TraceWriter {
public:
    TraceWriter(const Path& path, const SessionInfo& session, const ModelInfo& model,
                TraceFile::Lock lock = TraceFile::Lock::Take);
    /// Marks the trace as closed in order, unless an exception is under way or the last step could not be written.
    ~TraceWriter();
    TraceWriter(const TraceWriter&) = delete;
    TraceWriter& operator=(const TraceWriter&) = delete;

    void addBranch(const Branch& branch);
    void addModel(int64_t id, ModelInfo model);
    void addTokens(int64_t model, const TokenPieces& tokens);
    void addRequest(int64_t branch, const Request& request);

    /// The step must have been written.
    void attach(const StepOutline& step, const Attached& row) { row.insertInto(database_, step.branch, step.step); }
    template <typename Attachment>
    void attach(const StepOutline& step, const Attachment& attachment) {
        attach(step, Attached::of(attachment));
    }

    /// Makes one transaction of what `write` attaches.
    void together(const std::function<void()>& write);

    /// One transaction: the step, the segments and requests since the step before, and the tokens that they mention,
    /// with whatever `also` writes.
    void write(const StepRecord& record, std::span<const Segment> segments = {}, const TokenPieces& tokens = {},
               std::span<const Request> requests = {}, const std::function<void()>& also = {});

    /// For a writer that may be killed: an idle one has written all of its steps.
    void markIdle(bool isIdle);
    /// Steps are missing from here on, for this reason.
    void lose(const std::string& why);

private:
    void insertStep(const StepRecord& record);

    TraceFile file_;
    Database& database_ = file_.database();
    std::set<std::pair<int64_t, int64_t>> tokensWritten_;  // by model and id
    bool lacksStep_ = false;
    bool hasEnding_ = false;
};

}  // namespace genscope
