#pragma once

#include <memory>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "core/base/error.h"
#include "core/base/shape.h"

namespace genscope {

/// A tokenizer.json with a BPE model, or a vocab.json. Gives the ids and texts that transformers' AutoTokenizer gives.
class Tokenizer {
public:
    explicit Tokenizer(const Path& file);

    /// `addSpecial` applies the post-processor, which typically puts a start token first.
    std::vector<int64_t> encode(std::string_view input, bool addSpecial) const;

    /// Special tokens are kept, and unknown ids are skipped.
    std::string decode(std::span<const int64_t> ids) const;

    /// The bytes that a token adds in the middle of a text, which may be part of a character. Nothing for an unknown
    /// id.
    std::optional<std::string> piece(int64_t id) const;

private:
    struct Pipeline;
    std::shared_ptr<const Pipeline> pipeline_;
    Path file_;
};

}  // namespace genscope
