#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <string>
#include <string_view>

namespace genscope {

enum class DType : std::uint8_t {
    Float64,
    Float32,
    BFloat16,
    Float16,
    Float8E4M3,
    Float8E5M2,
    Int64,
    Int32,
    Int16,
    Int8,
    UInt64,
    UInt32,
    UInt16,
    UInt8,
    Bool,
};

std::int64_t sizeOf(DType dtype);
bool isFloat(DType dtype);

/// PyTorch's name: "bfloat16".
std::string nameOf(DType dtype);
std::optional<DType> dtypeNamed(std::string_view name);

/// From the name in a safetensors header: "BF16".
std::optional<DType> dtypeOfSafetensors(std::string_view name);

/// Reads one little-endian value of a float type, at any alignment.
float readFloat(DType dtype, const char* bytes);

}  // namespace genscope
