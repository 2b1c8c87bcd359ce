#include "core/trace/held_tensor.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstring>

#include "core/base/error.h"

namespace genscope {
namespace {

/// With its sign moved to the end, a float's bits sort by magnitude, and a NaN above all.
std::uint32_t rankOf(float value) {
    return std::rotl(std::bit_cast<std::uint32_t>(value), 1);
}

float valueOf(std::uint32_t rank) {
    return std::bit_cast<float>(std::rotr(rank, 1));
}

/// Moves to the next index within these ranges. False after the last.
bool moveOn(Shape& index, std::span<const Range> ranges) {
    for (size_t axis = index.size(); axis-- > 0;) {
        if (++index[axis] < ranges[axis].end) return true;
        index[axis] = ranges[axis].begin;
    }
    return false;
}

}  // namespace

TensorWindow wholeWindow(const Shape& shape) {
    TensorWindow window;
    for (const int64_t size : shape) window.push_back({{0, size}});
    return window;
}

float peakOf(std::span<const float> values) {
    std::uint32_t most = 0;
    for (const float value : values) most = std::max(most, rankOf(value));
    return std::abs(valueOf(most));
}

HeldTensor::HeldTensor(FloatArray array) : shape_(std::move(array.shape)) {
    const auto values = std::make_shared<const std::vector<float>>(std::move(array.values));
    data_ = reinterpret_cast<const char*>(values->data());
    owner_ = values;
}

void HeldTensor::copyOut(int64_t first, std::span<float> out) const {
    const int64_t width = sizeOf(dtype_);
    const char* bytes = data_ + (first * width);
    if (dtype_ == DType::Float32) {
        std::memcpy(out.data(), bytes, out.size_bytes());
    } else if (dtype_ == DType::BFloat16) {
        for (size_t at = 0; at < out.size(); ++at) {
            std::uint16_t upper = 0;
            std::memcpy(&upper, bytes + (2 * at), sizeof upper);
            out[at] = std::bit_cast<float>(std::uint32_t{upper} << 16);
        }
    } else {
        for (size_t at = 0; at < out.size(); ++at) out[at] = readFloat(dtype_, bytes + (width * at));
    }
}

FloatArray HeldTensor::read(const TensorWindow& window, const Progress& progress) const {
    const auto fits = [](const AxisWindow& axis, int64_t size) {
        return axis.pool > 0 && axis.pool <= std::max<int64_t>(size, 1) && axis.range.begin <= axis.range.end &&
               Range{0, size}.contains(axis.range);
    };
    if (!std::ranges::equal(window, shape_, fits)) throw InputError("the window", "it does not lie within the tensor");
    FloatArray out;
    for (const AxisWindow& axis : window) out.shape.push_back(axis.size());
    out.values.resize(checkedCount(out.shape).value());
    if (window.empty()) copyOut(0, out.values);
    if (window.empty() || out.values.empty()) return out;

    const auto outer = std::span(window).first(window.size() - 1);
    const AxisWindow& last = window.back();
    const Shape strides = rowMajorStrides(shape_);
    std::vector<Range> cells;
    for (const AxisWindow& axis : outer) cells.push_back({0, axis.size()});
    std::vector<Range> block(outer.size());
    std::vector<float> line(last.range.size());
    std::vector<std::uint32_t> ranks(line.size());
    Shape cell(outer.size());
    Shape index(outer.size());
    auto next = out.values.begin();
    do {
        report(progress, static_cast<double>(next - out.values.begin()), static_cast<double>(out.values.size()));
        for (size_t axis = 0; axis < outer.size(); ++axis) {
            index[axis] = outer[axis].range.begin + (cell[axis] * outer[axis].pool);
            block[axis] = {index[axis], std::min(index[axis] + outer[axis].pool, outer[axis].range.end)};
        }
        std::ranges::fill(ranks, 0);
        do {
            int64_t first = last.range.begin;
            for (size_t axis = 0; axis < outer.size(); ++axis) first += index[axis] * strides[axis];
            copyOut(first, line);
            for (size_t at = 0; at < line.size(); ++at) ranks[at] = std::max(ranks[at], rankOf(line[at]));
        } while (moveOn(index, block));
        for (int64_t at = 0; at < std::ssize(ranks); at += last.pool) {
            const auto end = ranks.begin() + std::min(at + last.pool, std::ssize(ranks));
            *next++ = valueOf(*std::max_element(ranks.begin() + at, end));
        }
    } while (moveOn(cell, cells));
    return out;
}

TensorFigures HeldTensor::figures(const Progress& progress) const {
    constexpr int64_t kChunk = 1 << 14;
    const int64_t count = checkedCount(shape_).value();
    std::vector<float> buffer(kChunk);
    const auto forChunks = [&](double pass, const auto& visit) {
        for (int64_t first = 0; first < count; first += kChunk) {
            report(progress, pass + (static_cast<double>(first) / static_cast<double>(count)), 2);
            const auto chunk = std::span(buffer).first(std::min(kChunk, count - first));
            copyOut(first, chunk);
            visit(first, chunk);
        }
    };
    TensorFigures found;
    float least = HUGE_VALF;
    float most = -HUGE_VALF;
    double sum = 0;
    double squares = 0;
    forChunks(0, [&](int64_t first, std::span<const float> chunk) {
        for (const float& value : chunk) {
            if (std::isfinite(value)) {
                least = std::min(least, value);
                most = std::max(most, value);
                sum += value;
                squares += static_cast<double>(value) * value;
                continue;
            }
            ++(std::isnan(value) ? found.nans : found.infinities);
            if (!found.firstNonFinite) found.firstNonFinite = first + (&value - chunk.data());
        }
    });
    const int64_t finite = count - found.nans - found.infinities;
    if (finite == 0) return found;
    found.least = least;
    found.most = most;
    found.mean = static_cast<float>(sum / static_cast<double>(finite));
    found.norm = static_cast<float>(std::sqrt(squares));
    found.counts.resize(most > least ? kBins : 1);
    const double binsPerUnit = most > least ? kBins / (static_cast<double>(most) - least) : 0;
    forChunks(1, [&](int64_t, std::span<const float> chunk) {
        for (const double value : chunk) {
            if (std::isfinite(value))
                ++found.counts[std::min(static_cast<int64_t>((value - least) * binsPerUnit), kBins - 1)];
        }
    });
    return found;
}

}  // namespace genscope
