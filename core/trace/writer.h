#pragma once

#include <map>
#include <span>
#include <string>

#include "core/trace/database.h"
#include "core/trace/step_record.h"

namespace genscope {

/// Token ids and the bytes that they stand for.
using TokenPieces = std::map<int64_t, std::string>;

/// Writes a .gstrace a step at a time. A reader may follow it, and a killed writer leaves every finished step.
class TraceWriter {
public:
    /// Replaces an older trace at `path`, and no other kind of file.
    TraceWriter(const Path& path, const SessionInfo& session, const ModelInfo& model);
    ~TraceWriter();
    TraceWriter(const TraceWriter&) = delete;
    TraceWriter& operator=(const TraceWriter&) = delete;

    void addBranch(const Branch& branch);

    /// One transaction: the step, the segments appended since the step before, and the tokens that either mentions.
    void write(const StepRecord& record, std::span<const Segment> segments = {}, const TokenPieces& tokens = {});

private:
    void insertStep(const StepRecord& record);

    Database database_;
};

}  // namespace genscope
