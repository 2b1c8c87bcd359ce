#include "core/engine/device/tensor.h"

#include <numeric>

#include <fmt/format.h>
#include <sys/mman.h>

#include "core/base/strings.h"
#include "core/engine/device/torch/runtime.h"

namespace genscope {
namespace {

/// Below this, asking the system how much is free costs more than it is worth.
constexpr int64_t kLargeBytes = int64_t{256} << 20;

/// From here on a tensor has pages of its own, which go back to the system with it. On the heap, a cache that grows
/// would leave holes as large as itself.
constexpr int64_t kMappedBytes = int64_t{256} << 10;

std::shared_ptr<void> mapPages(int64_t bytes) {
    void* pages = ::mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (pages == MAP_FAILED) throw std::bad_alloc();
    ::madvise(pages, bytes, MADV_HUGEPAGE);  // only a hint: a step reads these from end to end
    return {pages, [bytes](void* mapped) { ::munmap(mapped, bytes); }};
}

Dims contiguousStrides(const Dims& shape) {
    Dims strides = shape;
    int64_t stride = 1;
    for (size_t axis = shape.size(); axis-- > 0; stride *= shape[axis]) strides[axis] = stride;
    return strides;
}

Dims appended(const Dims& dims, int64_t last) {
    std::array<int64_t, 6> values{};
    *std::ranges::copy(dims, values.begin()).out = last;
    return Dims(std::span(values).first(dims.size() + 1));
}

}  // namespace

int64_t Dims::product() const {
    return std::accumulate(begin(), end(), int64_t{1}, std::multiplies<>());
}

Dims Dims::withLast(int64_t size) const {
    Dims changed = *this;
    changed[size_ - 1] = size;
    return changed;
}

Tensor Tensor::allocate(Device device, DType dtype, const Dims& shape) {
    const auto count = checkedCount(shape);
    if (!count) throw std::runtime_error(fmt::format("a tensor of shape {} is too large", formatShape(shape)));
    const int64_t bytes = std::max<int64_t>(*count * sizeOf(dtype), 1);
    if (!device.isCuda && bytes > kLargeBytes && bytes > availableMemory(device)) {
        throw std::runtime_error(fmt::format("out of memory on {}: {} more is needed, and {} is free", device.name(),
                                             formatBytes(bytes), formatBytes(availableMemory(device))));
    }
    const bool isMapped = !device.isCuda && bytes >= kMappedBytes;
    const std::shared_ptr<void> memory = isMapped ? mapPages(bytes) : libtorch::allocate(device, bytes);
    return borrow(device, dtype, shape, memory.get(), memory);
}

Tensor Tensor::borrow(Device device, DType dtype, const Dims& shape, const void* data,
                      std::shared_ptr<const void> owner) {
    Tensor tensor;
    tensor.owner_ = std::move(owner);
    tensor.data_ = const_cast<void*>(data);
    tensor.shape_ = shape;
    tensor.strides_ = contiguousStrides(shape);
    tensor.dtype_ = dtype;
    tensor.device_ = device;
    return tensor;
}

bool Tensor::isContiguous() const {
    const Dims dense = contiguousStrides(shape_);
    for (size_t axis = 0; axis < shape_.size(); ++axis) {
        if (shape_[axis] > 1 && strides_[axis] != dense[axis]) return false;
    }
    return true;
}

Tensor Tensor::narrow(int axis, Range range) const {
    if (range.size() < 0 || !Range{0, size(axis)}.contains(range)) {
        throw std::out_of_range(
            fmt::format("{}:{} lies outside axis {} of {}", range.begin, range.end, axis, describe()));
    }
    Tensor view = *this;
    view.data_ = data<char>() + range.begin * strides_[index(axis)] * sizeOf(dtype_);
    view.shape_[index(axis)] = range.size();
    return view;
}

Tensor Tensor::transposed(int first, int second) const {
    Tensor view = *this;
    std::swap(view.shape_[index(first)], view.shape_[index(second)]);
    std::swap(view.strides_[index(first)], view.strides_[index(second)]);
    return view;
}

Tensor Tensor::splitLast(int64_t last) const {
    if (size(-1) % last != 0)
        throw std::runtime_error(fmt::format("{} does not split into parts of {}", describe(), last));
    const int64_t stride = strides_[index(-1)];
    Tensor view = *this;
    view.shape_ = appended(shape_.withLast(size(-1) / last), last);
    view.strides_ = appended(strides_.withLast(stride * last), stride);
    return view;
}

Tensor Tensor::reinterpreted(DType dtype, const Dims& shape) const {
    if (!isContiguous() || shape.product() * sizeOf(dtype) > bytes()) {
        throw std::logic_error(fmt::format("{} cannot be viewed as {}", describe(), formatShape(shape)));
    }
    return borrow(device_, dtype, shape, data_, owner_);
}

Tensor Tensor::seenFrom(Device device) const {
    if (device.isCuda || device_.isCuda) throw std::logic_error("only CPU devices share memory");
    Tensor view = *this;
    view.device_ = device;
    return view;
}

std::string Tensor::describe() const {
    return fmt::format("{} {} on {}", nameOf(dtype_), formatShape(shape_), device_.name());
}

}  // namespace genscope
