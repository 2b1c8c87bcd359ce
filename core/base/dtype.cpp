#include "core/base/dtype.h"

#include <array>
#include <bit>
#include <cstring>
#include <stdexcept>

#include "core/base/widen.h"

namespace genscope {
namespace {

static_assert(std::endian::native == std::endian::little, "checkpoints and traces are read in place");

struct Description {
    std::string_view name;
    std::string_view safetensors;
    std::int64_t size;
};

// In the order of DType.
constexpr std::array<Description, 15> kDescriptions{{
    {"float64", "F64", 8},
    {"float32", "F32", 4},
    {"bfloat16", "BF16", 2},
    {"float16", "F16", 2},
    {"float8_e4m3fn", "F8_E4M3", 1},
    {"float8_e5m2", "F8_E5M2", 1},
    {"int64", "I64", 8},
    {"int32", "I32", 4},
    {"int16", "I16", 2},
    {"int8", "I8", 1},
    {"uint64", "U64", 8},
    {"uint32", "U32", 4},
    {"uint16", "U16", 2},
    {"uint8", "U8", 1},
    {"bool", "BOOL", 1},
}};

std::optional<DType> find(std::string_view Description::* field, std::string_view name) {
    for (size_t index = 0; index < kDescriptions.size(); ++index) {
        if (kDescriptions[index].*field == name) return static_cast<DType>(index);
    }
    return std::nullopt;
}

template <typename T>
T load(const char* bytes) {
    T value;
    std::memcpy(&value, bytes, sizeof value);
    return value;
}

}  // namespace

std::int64_t sizeOf(DType dtype) {
    return kDescriptions[static_cast<size_t>(dtype)].size;
}

bool isFloat(DType dtype) {
    return dtype <= DType::Float8E5M2;
}

std::string nameOf(DType dtype) {
    return std::string(kDescriptions[static_cast<size_t>(dtype)].name);
}

std::optional<DType> dtypeNamed(std::string_view name) {
    return find(&Description::name, name);
}

std::optional<DType> dtypeOfSafetensors(std::string_view name) {
    return find(&Description::safetensors, name);
}

float readFloat(DType dtype, const char* bytes) {
    switch (dtype) {
        case DType::Float64: return static_cast<float>(load<double>(bytes));
        case DType::Float32: return load<float>(bytes);
        case DType::BFloat16: return widenBFloat16(load<std::uint16_t>(bytes));
        case DType::Float16: return widenFloat16(load<std::uint16_t>(bytes));
        case DType::Float8E4M3: return widenFloat8E4M3(load<std::uint8_t>(bytes));
        case DType::Float8E5M2: return widenFloat8E5M2(load<std::uint8_t>(bytes));
        default: throw std::logic_error(nameOf(dtype) + " is not a float type");
    }
}

}  // namespace genscope
