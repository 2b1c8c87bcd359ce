#pragma once

#include <functional>
#include <stdexcept>
#include <string>
#include <vector>

#include "core/base/json.h"

/// The stages of a tokenizer.json pipeline, each built from its part of the file.
namespace genscope::text {

/// The file asks for something that is not implemented here. `Tokenizer` adds the file's name.
class Unsupported : public std::runtime_error {
public:
    Unsupported(const std::string& stage, const std::string& name)
        : std::runtime_error("the " + stage + " \"" + name + "\" is not supported") {}
};

/// A stretch of text that no token crosses.
struct Word {
    std::string text;
    bool startsInput = false;
};

using Normalizer = std::function<std::string(std::string)>;
using PreTokenizer = std::function<std::vector<Word>(const Word&)>;

/// `Whole` decodes a text. `Piece` decodes from the middle of one: no leading space is dropped, and the bytes of a
/// split character are kept, so that pieces can be joined later.
enum class Decoding { Whole, Piece };
using Detokenizer = std::function<void(std::vector<std::string>& tokens, Decoding)>;

Normalizer makeNormalizer(const Json& spec);
PreTokenizer makePreTokenizer(const Json& spec);
Detokenizer makeDecoder(const Json& spec);

}  // namespace genscope::text
