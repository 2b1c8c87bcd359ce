#pragma once

#include <string_view>

#include "core/base/shape.h"

/// The JSON arrays of a step's outline. A long trace has half a million of them, nearly all tiny, so the plain forms
/// that writers use are read directly, and anything else goes through the JSON parser.
namespace genscope::codec {

IntArray decodeIntegers(std::string_view json);
std::vector<int64_t> decodeList(std::string_view json);
std::vector<std::string> decodeLetters(std::string_view json);

}  // namespace genscope::codec
