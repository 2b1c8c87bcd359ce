#pragma once

#include <memory>

#include "core/base/dtype.h"
#include "core/base/progress.h"
#include "core/trace/records.h"

namespace genscope {

/// The part of one axis that is asked for. Each `pool` entries of it become one.
struct AxisWindow {
    Range range;
    int64_t pool = 1;

    int64_t size() const { return (range.size() + pool - 1) / pool; }
    bool operator==(const AxisWindow&) const = default;
};
using TensorWindow = std::vector<AxisWindow>;

TensorWindow wholeWindow(const Shape& shape);

/// Row-major floats of any type, which are read a window at a time.
class HeldTensor {
public:
    static constexpr int64_t kBins = 64;

    explicit HeldTensor(FloatArray array);
    HeldTensor(Shape shape, DType dtype, std::string_view bytes, std::shared_ptr<const void> owner)
        : shape_(std::move(shape)), dtype_(dtype), data_(bytes.data()), owner_(std::move(owner)) {}

    /// Of the values that are pooled, a NaN wins, and then the largest magnitude. Throws `InputError` for a window
    /// that does not lie within the tensor.
    FloatArray read(const TensorWindow& window, const Progress& progress = {}) const;
    TensorFigures figures(const Progress& progress = {}) const;

private:
    void copyOut(int64_t first, std::span<float> out) const;

    Shape shape_;
    DType dtype_ = DType::Float32;
    const char* data_ = nullptr;
    std::shared_ptr<const void> owner_;
};

/// The largest magnitude, or NaN if there is one.
float peakOf(std::span<const float> values);

}  // namespace genscope
