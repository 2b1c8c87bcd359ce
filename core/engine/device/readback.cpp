#include "core/engine/device/readback.h"

#include <utility>

#include "core/engine/device/cuda_ops.h"
#include "core/engine/device/ops.h"

namespace genscope {
namespace {

/// Contiguous float32 on `device`: the tensor itself if it already is.
const float* floatsOn(Device device, const Tensor& x, Workspace& workspace) {
    if (!x.defined()) return nullptr;
    if (x.device() == device && x.dtype() == DType::Float32 && x.isContiguous()) return x.data<float>();
    const Tensor converted = workspace.take(device, DType::Float32, x.shape());
    ops::transfer(x, converted);
    return converted.data<float>();
}

}  // namespace

std::uint64_t Readback::digestOf(std::span<const Summary> parts) {
    std::uint64_t digest = 0;
    for (const Summary& part : parts) digest += part.digest;
    return digest;
}

std::uint64_t Readback::digestOf(std::span<const int64_t> values) {
    std::uint64_t digest = 0;
    for (int64_t index = 0; index < std::ssize(values); ++index)
        digest += kernels::digestTerm(static_cast<std::uint32_t>(values[index]), index);
    return digest;
}

Readback::Place Readback::reserve(Device device, int64_t bytes) {
    constexpr int64_t kAlignment = 16;
    int64_t& used = used_[device];
    const int64_t begin = kernels::ceilDiv(used, kAlignment) * kAlignment;
    Tensor& sheet = workspace_.sheetOn(device);
    if (!sheet.defined() || sheet.bytes() < begin + bytes) {
        const Tensor larger = Tensor::allocate(device, DType::UInt8, {2 * (begin + bytes)});
        if (used > 0) ops::copy(sheet.narrow(0, {0, used}), larger.narrow(0, {0, used}));
        sheet = larger;
    }
    used = begin + bytes;
    return {device, {begin, used}};
}

Tensor Readback::at(Place place) {
    return workspace_.sheetOn(place.device).narrow(0, place.bytes);
}

Readback::Place Readback::placeCopy(const Tensor& x, DType dtype) {
    const Place place = reserve(x.device(), x.count() * sizeOf(dtype));
    if (x.count() > 0) ops::copy(x, at(place).reinterpreted(dtype, x.shape()));
    return place;
}

Readback::Place Readback::placeSummaries(const Vectors& vectors) {
    const Tensor& x = vectors.values;
    if (cuda::serves(x.device())) return placeOnGpu(vectors);
    const Device device = x.device().isCuda ? Device{} : x.device();
    const Workspace::Scope scope(workspace_);
    const kernels::SummaryJob job{floatsOn(device, x, workspace_), floatsOn(device, vectors.previous, workspace_),
                                  x.count() / vectors.width, vectors.width, vectors.perDigest};
    const Place place = reserve(device, job.vectors * static_cast<int64_t>(sizeof(Summary)));
    kernels::cpu::summarize(job, at(place).data<Summary>());
    return place;
}

Readback::Place Readback::placeOnGpu(const Vectors& vectors) {
    const Tensor& x = vectors.values;
    const auto dense = [](const Tensor& part) { return part.isContiguous() ? part : ops::clone(part); };
    const Place place = reserve(x.device(), x.count() / vectors.width * static_cast<int64_t>(sizeof(Summary)));
    unlaunched_[x.device()].push_back({dense(x), dense(vectors.previous), vectors.width, vectors.perDigest, place});
    if (!vectors.outlastDelivery) launchSummaries(x.device());
    return place;
}

void Readback::launchSummaries(Device device) {
    // Only now are the results' addresses known, as the sheet may have grown.
    std::vector<cuda::Summaries> tensors;
    for (const Unlaunched& next : std::exchange(unlaunched_[device], {}))
        tensors.push_back({next.values, next.previous, next.width, next.perDigest, at(next.place).data<Summary>()});
    cuda::summarize(tensors);
}

void Readback::deliver() {
    for (const auto& waiting : unlaunched_) launchSummaries(waiting.first);
    const std::vector<Order> orders = std::exchange(orders_, {});
    const Workspace::Scope scope(workspace_);
    std::map<Device, const char*> fetched;
    for (const auto& [device, used] : std::exchange(used_, {})) {
        const Tensor there = at({device, {0, used}});
        const Tensor here = device == Device{} ? there : workspace_.take({}, DType::UInt8, {used});
        if (device != Device{}) ops::transfer(there, here);
        fetched[device] = here.data<char>();
    }
    for (const auto& [place, receiver] : orders)
        receiver(fetched[place.device] + place.bytes.begin, place.bytes.size());
}

}  // namespace genscope
