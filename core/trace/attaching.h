#pragma once

#include "core/trace/codec.h"
#include "core/trace/database.h"

namespace genscope {

/// A row of `attachments`, ready to be written by whoever has the trace.
struct Attached {
    std::string kind;
    codec::Encoded encoded;

    template <typename Record>
    static Attached of(const Record& record) {
        return {std::string(Record::kKind), codec::encode(record)};
    }

    /// `branch` is the one that took the step.
    void insertInto(Database& trace, int64_t branch, int64_t step) const {
        trace.execute("INSERT INTO attachments SELECT NULL, id, ?, ?, ? FROM steps WHERE branch = ? AND step = ?", kind,
                      encoded.json, Blob::of(encoded.floats), branch, step);
    }
};

}  // namespace genscope
