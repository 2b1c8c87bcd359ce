#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "core/trace/records.h"

/// Records to and from the columns of a trace. Decoding throws `std::exception` on anything malformed.
namespace genscope::codec {

/// Structure goes in JSON. Measured numbers go in `floats`, which is compact and can hold a NaN.
struct Encoded {
    std::string json;
    std::vector<float> floats;
};

/// For the records that have a row of their own or that a target is sent, arrays, and vectors of integers and of
/// strings.
template <typename Record>
Encoded encode(const Record& record);

/// For people and scripts: the numbers stand in the JSON itself, a NaN as null.
template <typename Record>
std::string encodeInline(const Record& record);

template <typename Record>
Record decode(std::string_view json, std::string_view floatBytes = {});

}  // namespace genscope::codec
