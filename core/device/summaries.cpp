#include "core/device/summaries.h"

#include <chrono>
#include <utility>

#include "core/device/cuda_ops.h"
#include "core/device/ops.h"

namespace genscope {
namespace {

thread_local std::chrono::duration<double> timeSpent{};

/// Contiguous float32 on `device`: the tensor itself if it already is.
const float* floatsOn(Device device, const Tensor& x, Workspace& workspace) {
    if (!x.defined()) return nullptr;
    if (x.device().isCuda == device.isCuda && x.dtype() == DType::Float32 && x.isContiguous()) return x.data<float>();
    const Tensor converted = workspace.take(device, DType::Float32, x.shape());
    ops::transfer(x, converted);
    return converted.data<float>();
}

}  // namespace

size_t SummaryQueue::sheetFor(Device device, int64_t count) {
    // On a GPU, room for all the layers of a decode step.
    const int64_t least = device.isCuda ? 1 << 15 : 256;
    constexpr int64_t kBytes = sizeof(Summary);
    const auto roomy = std::ranges::find_if(sheets_, [&](const Sheet& sheet) {
        return sheet.bytes.device() == device && (sheet.used + count) * kBytes <= sheet.bytes.bytes();
    });
    if (roomy != sheets_.end()) return roomy - sheets_.begin();
    sheets_.push_back({Tensor::allocate(device, DType::UInt8, {std::max(count, least) * kBytes})});
    return sheets_.size() - 1;
}

void SummaryQueue::add(const Tensor& x, int64_t width, int64_t vectorsPerDigest, const Tensor& previous,
                       Receiver receiver) {
    const auto started = std::chrono::steady_clock::now();
    const Device device = cuda::kernelsWork(x.device()) ? x.device() : Device{};
    const Workspace::Scope scope(workspace_);
    const kernels::SummaryJob job{floatsOn(device, x, workspace_), floatsOn(device, previous, workspace_),
                                  x.count() / width, width, vectorsPerDigest};
    const size_t index = sheetFor(device, job.vectors);
    Sheet& sheet = sheets_[index];
    if (device.isCuda) {
        cuda::summarize(device, job, sheet.bytes.data<Summary>() + sheet.used);
    } else {
        kernels::cpu::summarize(job, sheet.bytes.data<Summary>() + sheet.used);
    }
    orders_.push_back({index, {sheet.used, sheet.used + job.vectors}, std::move(receiver)});
    sheet.used += job.vectors;
    timeSpent += std::chrono::steady_clock::now() - started;
}

double SummaryQueue::secondsSpent() {
    return timeSpent.count();
}

void SummaryQueue::deliver() {
    std::vector<Sheet> sheets = std::exchange(sheets_, {});
    const std::vector<Order> orders = std::exchange(orders_, {});
    for (Sheet& sheet : sheets) {
        if (!sheet.bytes.device().isCuda) continue;
        const Tensor filled = sheet.bytes.narrow(0, {0, sheet.used * static_cast<int64_t>(sizeof(Summary))});
        sheet.bytes = Tensor::allocate({}, DType::UInt8, filled.shape());
        ops::transfer(filled, sheet.bytes);
    }
    for (const Order& order : orders) {
        const Summary* all = sheets[order.sheet].bytes.data<Summary>();
        order.receiver({all + order.summaries.begin, all + order.summaries.end});
    }
}

std::vector<Summary> summarize(const Tensor& x, int64_t width, Workspace& workspace, int64_t vectorsPerDigest,
                               const Tensor& previous) {
    std::vector<Summary> summaries;
    SummaryQueue queue(workspace);
    queue.add(x, width, vectorsPerDigest, previous,
              [&](std::span<const Summary> taken) { summaries.assign(taken.begin(), taken.end()); });
    queue.deliver();
    return summaries;
}

std::uint64_t digestOf(const Tensor& x, Workspace& workspace) {
    std::uint64_t digest = 0;
    if (x.count() == 0) return digest;
    if (isFloat(x.dtype())) {
        for (const Summary& part : summarize(x, x.size(-1), workspace, x.count())) digest += part.digest;
        return digest;
    }
    int64_t index = 0;
    for (const int64_t value : ops::readIntegers(x))
        digest += kernels::digestTerm(static_cast<std::uint32_t>(value), index++);
    return digest;
}

}  // namespace genscope
