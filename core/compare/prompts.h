#pragma once

#include "core/trace/describe.h"

namespace genscope {

/// Cut short if it is long, and safe to print.
std::string inQuotes(std::string_view text);

/// `token 12 ("fox")`, or "token 12" without a tokenizer.
std::string describeToken(int64_t id, const PieceOf& pieceOf);

/// How the second prompt differs from the first, in whole sentences.
std::string describePrompts(std::span<const int64_t> a, std::span<const int64_t> b, const PieceOf& piecesOfA,
                            const PieceOf& piecesOfB);

/// What differs between two texts, without what they begin and end with alike. `what` names one, as "prompt" does.
std::string describeTexts(std::string_view a, std::string_view b, const std::string& what);

}  // namespace genscope
