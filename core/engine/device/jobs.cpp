#include "core/engine/device/jobs.h"

namespace genscope::jobs {

std::optional<kernels::Element> elementOf(DType dtype) {
    switch (dtype) {
        case DType::Float32: return kernels::Element::Float32;
        case DType::BFloat16: return kernels::Element::BFloat16;
        case DType::Float16: return kernels::Element::Float16;
        case DType::Float8E4M3: return kernels::Element::Float8E4M3;
        case DType::Float8E5M2: return kernels::Element::Float8E5M2;
        default: return std::nullopt;
    }
}

std::optional<int64_t> vectorStride(const Tensor& x, int axes) {
    if (x.rank() < axes || x.count() == 0) return std::nullopt;
    std::optional<int64_t> stride;
    int64_t expected = 1;
    for (int64_t axis = x.rank() - 1; axis >= 0; --axis) {
        if (x.shape()[axis] == 1) continue;
        if (axis < x.rank() - axes && !stride) stride = expected = x.strides()[axis];
        if (x.strides()[axis] != expected) return std::nullopt;
        expected *= x.shape()[axis];
    }
    return stride.value_or(expected);
}

kernels::AnyPointer Reader::anyPointer(const Tensor& x) {
    const auto element = elementOf(x.dtype());
    require(element && sizeOf(x.dtype()) > 1);
    return {x.data(), element.value_or(kernels::Element::Float32)};
}

kernels::AnyVectors Reader::anyVectors(const Tensor& x, int axes) {
    if (!x.defined()) return {};
    const auto stride = vectorStride(x, axes);
    require(stride.has_value());
    return {anyPointer(x), stride.value_or(0)};
}

kernels::KvView Reader::kvView(const Tensor& x) {
    if (!x.defined()) return {};
    require(x.strides()[3] == 1 || x.size(3) == 1);
    return {anyPointer(x), x.strides()[0], x.strides()[1], x.strides()[2]};
}

kernels::PairJob pair(Reader& read, const Tensor& x, const Tensor& y) {
    return {read.anyVectors(x), read.anyVectors(y), x.count() / std::max<int64_t>(x.size(-1), 1), x.size(-1)};
}

kernels::NormJob norm(Reader& read, const Tensor& x, const Norm& norm, const Tensor& out) {
    const int64_t groups = norm.bias.defined() ? 1 : norm.groups;
    read.require(groups > 0 && x.size(-1) % groups == 0);
    const kernels::PairJob both = pair(read, x, out);
    return {both.x,
            both.y,
            both.count,
            both.width,
            groups,
            read.dense(norm.weight),
            read.dense(norm.bias),
            static_cast<float>(norm.epsilon)};
}

kernels::RotationJob rotation(Reader& read, const Tensor& queries, const Tensor& keys, const Tensor& positions,
                              const Rotation& rotation) {
    read.require(queries.size(3) % 2 == 0);
    return {.queries = read.anyVectors(queries, 2),
            .keys = read.anyVectors(keys, 2),
            .count = queries.size(0) * queries.size(1),
            .queryHeads = queries.size(2),
            .keyHeads = keys.size(2),
            .half = queries.size(3) / 2,
            .axes = rotation.frequencies.size(0),
            .positions = read.dense<int64_t>(positions, DType::Int64),
            .frequencies = read.dense(rotation.frequencies),
            .scale = static_cast<float>(rotation.scale)};
}

kernels::AttentionJob attention(Reader& read, const Tensor& queries, const KeysAndValues& seen, const Mask& mask,
                                HeadMap heads, double scale, const Tensor& out) {
    read.require(heads.firstQueryHead >= 0);
    return {.queries = read.anyVectors(queries, 2),
            .out = read.anyVectors(out, 2),
            .keys = read.kvView(seen.keys),
            .values = read.kvView(seen.values),
            .rows = queries.size(0),
            .fed = queries.size(1),
            .heads = queries.size(2),
            .headDim = queries.size(3),
            .keyCount = seen.slotCount(),
            .firstQueryHead = heads.firstQueryHead,
            .queriesPerKv = heads.queriesPerKv,
            .runs = read.dense<int64_t>(mask.runs, DType::Int64),
            .runCount = mask.runs.size(2),
            .scale = static_cast<float>(scale)};
}

}  // namespace genscope::jobs
