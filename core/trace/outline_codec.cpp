#include "core/trace/outline_codec.h"

#include <charconv>

#include "core/trace/codec.h"

namespace genscope::codec {
namespace {

/// One list of integers inside any number of brackets, with no spaces: `[[3,4]]`.
std::optional<IntArray> readOneList(std::string_view json) {
    const size_t depth = json.find_first_not_of('[');
    if (depth == 0 || depth > 3 || json.size() <= 2 * depth ||
        json.find_first_not_of(']', json.size() - depth) != std::string_view::npos)
        return std::nullopt;
    IntArray array{Shape(depth, 1)};
    const char* const end = json.data() + json.size() - depth;
    for (const char* next = json.data() + depth;; ++next) {
        const auto [after, error] = std::from_chars(next, end, array.values.emplace_back());
        if (error != std::errc() || (after != end && *after != ',')) return std::nullopt;
        next = after;
        if (next == end) break;
    }
    array.shape.back() = std::ssize(array.values);
    return array;
}

}  // namespace

IntArray decodeIntegers(std::string_view json) {
    auto plain = readOneList(json);
    return plain ? std::move(*plain) : decode<IntArray>(json);
}

std::vector<int64_t> decodeList(std::string_view json) {
    auto plain = readOneList(json);
    return plain && plain->shape.size() == 1 ? std::move(plain->values) : decode<std::vector<int64_t>>(json);
}

std::vector<std::string> decodeLetters(std::string_view json) {
    const bool isOneRow =
        json.starts_with("[\"") && json.ends_with("\"]") && json.find_first_not_of("peg_.?", 2) == json.size() - 2;
    if (isOneRow) return {std::string(json.substr(2, json.size() - 4))};
    return decode<std::vector<std::string>>(json);
}

}  // namespace genscope::codec
