#include "core/io/json_lists.h"

#include <algorithm>
#include <cmath>

#include <fmt/format.h>
#include <nlohmann/json.hpp>

#include "core/base/json.h"

namespace genscope {
namespace {

/// JavaScript and pandas write a NaN as null.
std::optional<float> numberIn(const Json& value) {
    if (value.is_number()) return static_cast<float>(value.get<double>());
    if (value.is_null()) return NAN;
    const auto word = value.find("__float__");
    if (word == value.end()) return std::nullopt;
    return *word == "Infinity" ? INFINITY : *word == "-Infinity" ? -INFINITY : NAN;
}

/// The shape that the first element at each depth implies. Nothing unless that leads to a list with a number in it.
std::optional<Shape> shapeOf(const Json& value) {
    Shape shape;
    for (const Json* list = &value; list->is_array() && shape.size() < kMaxAxes; list = &list->front()) {
        shape.push_back(std::ssize(*list));
        if (list->empty() || numberIn(list->front())) return shape;
        const bool isMarred = list->front().is_primitive() && std::ranges::any_of(*list, &Json::is_number_float);
        if (isMarred) return shape;
    }
    return std::nullopt;
}

struct Flattened {
    std::vector<float> values;
    bool allIntegers = true;
    std::string flaw;
    std::string flawAt;

    bool add(const Json& value, std::span<const int64_t> shape) {
        if (shape.empty()) {
            const auto number = numberIn(value);
            if (!number) flaw = fmt::format("is a JSON {}, not a number", value.type_name());
            values.push_back(number.value_or(0));
            allIntegers = allIntegers && value.is_number_integer();
            return number.has_value();
        }
        if (!value.is_array() || std::ssize(value) != shape[0]) {
            flaw = fmt::format("has a length of {}, not {}", value.size(), shape[0]);
            return false;
        }
        for (int64_t index = 0; index < shape[0]; ++index) {
            if (add(value[index], shape.subspan(1))) continue;
            flawAt = fmt::format("[{}]{}", index, flawAt);
            return false;
        }
        return true;
    }
};

StoredTensor tensorOf(const Path& file, const Json& list, const Shape& shape) {
    Flattened flat;
    if (!flat.add(list, shape)) {
        return {.file = file, .typeName = fmt::format("uneven lists ({} {})", flat.flawAt, flat.flaw)};
    }
    StoredTensor tensor = parsedTensor(file, std::move(flat.values), flat.allIntegers);
    tensor.shape = shape;
    tensor.strides = rowMajorStrides(shape);
    return tensor;
}

void collect(const Path& file, const Json& value, const std::string& key, StoredTensors& tensors) {
    if (const auto shape = shapeOf(value)) {
        requireTensorCount(file, tensors.size() + 1);
        tensors[key] = tensorOf(file, value, *shape);
        return;
    }
    for (const auto& entry : value.items()) {
        if (entry.value().is_structured()) collect(file, entry.value(), keyInside(key, entry.key()), tensors);
    }
}

}  // namespace

bool looksLikeJson(std::string_view text) {
    const size_t first = text.find_first_not_of(" \t\r\n");
    return first != std::string_view::npos && (text[first] == '[' || text[first] == '{');
}

StoredTensors readJsonLists(const Path& file, std::string_view text) {
    StoredTensors tensors;
    collect(file, parseJson(text, file), "", tensors);
    return tensors;
}

}  // namespace genscope
