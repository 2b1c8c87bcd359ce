#include "core/trace/writer.h"

#include "core/base/home.h"
#include "core/base/log.h"
#include "core/trace/codec.h"
#include "core/trace/columns.h"

namespace genscope {

TraceWriter::TraceWriter(const Path& path, const SessionInfo& session, const ModelInfo& model, TraceFile::Lock lock)
    : file_(path, lock) {
    file_.inTransaction([&] {
        database_.execute("INSERT INTO session VALUES (?)", codec::encode(session).json);
        addModel(0, model);
        addBranch({.label = "main"});
    });
}

TraceWriter::~TraceWriter() {
    try {
        if (lacksStep_ || hasEnding_ || std::uncaught_exceptions() > 0) return;
        markIdle(false);
        database_.execute("INSERT INTO ending VALUES ('{}')");
    } catch (const std::exception& error) {
        log::warn(std::string(error.what()) + "; keep its -wal file beside it");
    }
}

void TraceWriter::addBranch(const Branch& branch) {
    database_.execute("INSERT INTO branches VALUES (?, ?, ?, ?)", branch.id, branch.parent, branch.firstStep,
                      branch.label);
}

void TraceWriter::addModel(int64_t id, ModelInfo model) {
    model.path = withHomeShortened(model.path);
    database_.execute("INSERT INTO models VALUES (?, ?)", id, codec::encode(model).json);
}

void TraceWriter::addTokens(int64_t model, const TokenPieces& tokens) {
    for (const auto& [id, piece] : tokens) {
        if (tokensWritten_.contains({model, id})) continue;
        database_.execute("INSERT OR IGNORE INTO tokens VALUES (?, ?, ?)", model, id, Blob{piece});
    }
}

void TraceWriter::addRequest(int64_t branch, const Request& request) {
    database_.execute("INSERT OR REPLACE INTO requests VALUES (?, ?, ?, ?)", branch, request.id, request.step,
                      codec::encode(request).json);
}

void TraceWriter::together(const std::function<void()>& write) {
    file_.inTransaction(write);
}

void TraceWriter::write(const StepRecord& record, std::span<const Segment> segments, const TokenPieces& tokens,
                        std::span<const Request> requests, const std::function<void()>& also) {
    lacksStep_ = true;
    file_.inTransaction([&] {
        for (const Request& request : requests) addRequest(record.branch, request);
        for (Segment segment : segments) {
            segment.source = withHomeShortened(segment.source);
            const codec::Encoded encoded = codec::encode(segment);
            database_.execute("INSERT INTO segments VALUES (NULL, ?, ?, ?, ?)", record.branch, record.step,
                              encoded.json, Blob::of(encoded.floats));
        }
        addTokens(record.model, tokens);
        record.isServed && !record.batch ? insertStep(withColumns(record)) : insertStep(record);
        if (also) also();
    });
    lacksStep_ = false;
    for (const auto& token : tokens) tokensWritten_.emplace(record.model, token.first);
    file_.emptyLogIfDue(record.failed);
}

void TraceWriter::markIdle(bool isIdle) {
    database_.execute(isIdle ? R"(INSERT INTO ending VALUES ('{"idle":true}'))" : "DELETE FROM ending");
}

void TraceWriter::lose(const std::string& why) {
    hasEnding_ = true;
    addLoss(database_, why);
}

void TraceWriter::insertStep(const StepRecord& record) {
    database_.execute("INSERT INTO steps VALUES (NULL, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?)", record.branch,
                      record.step, record.model, record.cache, record.rows, record.past, record.fed,
                      static_cast<int64_t>(record.failed), record.seconds, codec::encode(record.origins).json,
                      codec::encode(record.ids).json, codec::encode(record.positions).json,
                      codec::encode(record.slots).json, codec::encode(record.chosen).json);
    const codec::Encoded details = codec::encode(record);
    database_.execute("INSERT INTO details VALUES (last_insert_rowid(), ?, ?)", details.json, Blob::of(details.floats));
}

}  // namespace genscope
