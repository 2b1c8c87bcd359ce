#pragma once

#include "core/base/progress.h"
#include "core/channel/channel.h"

namespace genscope {

/// One question, and the answer that is being made.
struct Exchange {
    const Message& question;
    Message& answer;
    const Progress& progress;

    const Json& operator[](const char* name) const { return question.fields.at(name); }
    const std::string& bytes(const char* name) const { return question.bytesAt((*this)[name]); }
    template <typename Record>
    Record record(const char* name) const {
        return question.recordAt<Record>((*this)[name]);
    }
    template <typename Record>
    void reply(const Record& record) const {
        answer.fields["record"] = answer.putRecord(record);
    }
};

/// The child's side: until the channel closes, `handle` answers each question. What it throws is sent in its place.
void answerAll(const Channel& channel, const std::function<void(const Exchange&)>& handle);

}  // namespace genscope
