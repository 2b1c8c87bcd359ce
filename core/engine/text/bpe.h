#pragma once

#include <optional>
#include <string>
#include <string_view>
#include <unordered_map>
#include <vector>

#include "core/base/json.h"
#include "core/base/shape.h"

namespace genscope::text {

/// Throws `Unsupported` unless the "model" of a tokenizer.json is one that `Bpe` runs.
void refuseOtherModels(const Json& spec);

/// The "model" of a tokenizer.json: byte-pair encoding of one word.
class Bpe {
public:
    explicit Bpe(const Json& spec);

    void encode(std::string_view word, std::vector<int64_t>& ids) const;
    std::optional<int64_t> idOf(const std::string& token) const;
    const std::string* tokenOf(int64_t id) const;

private:
    struct Merge {
        int64_t rank;
        int64_t result;
    };

    void addMerge(const std::string& left, const std::string& right, int64_t rank);
    const Merge* findMerge(int64_t left, int64_t right) const;
    std::vector<int64_t> characterIds(std::string_view word) const;
    bool appendFallbackBytes(std::string_view character, std::vector<int64_t>& ids) const;

    std::unordered_map<std::string, int64_t> ids_;
    std::unordered_map<int64_t, std::string> tokens_;
    std::unordered_map<std::uint64_t, Merge> merges_;
    std::optional<int64_t> unknown_;
    bool fuseUnknown_ = false;
    bool byteFallback_ = false;
    bool wholeWordsFirst_ = false;
};

}  // namespace genscope::text
