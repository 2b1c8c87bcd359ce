#pragma once

#include "core/trace/step_record.h"

namespace genscope {

/// One row of a request's prompt, padding included.
struct Prompt {
    std::vector<int64_t> ids;     // kNoToken for an embedding row
    std::vector<Digest> digests;  // of those embedding rows, in order
    Runs padding;
    int64_t past = 0;  // the positions that the caller says come before it, in the cache

    bool operator==(const Prompt&) const = default;
};

/// What a caller asked for. docs/trace-format.md describes every field.
struct Request {
    int64_t id = 0;
    int64_t step = 0;       // the first that served it
    bool inferred = false;  // from the steps, since there was no call such as `generate`
    std::string source;
    std::vector<Prompt> prompts;
    std::vector<RequestAttachment> attachments;
    std::map<std::string, std::string> given;
    std::map<std::string, std::string> settings;
    std::vector<int64_t> eosIds;
    std::optional<int64_t> maxNewTokens;
    std::vector<std::vector<int64_t>> returned;
    std::optional<int64_t> draftsFor;  // the request whose assistant made this one
    std::string name;                  // that a serving engine knows it by

    /// Empty if it has none of that name.
    std::string setting(const std::string& key) const {
        const auto found = settings.find(key);
        return found == settings.end() ? "" : found->second;
    }
    bool hasDrafts() const { return setting("mode") == "assisted_generation"; }
    bool operator==(const Request&) const = default;
};

}  // namespace genscope
