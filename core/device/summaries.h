#pragma once

#include <functional>
#include <vector>

#include "core/device/workspace.h"
#include "kernels/summaries.h"

namespace genscope {

using kernels::Summary;

/// Takes summaries on the tensors' own devices, and fetches them together, so that a GPU is not waited for at each
/// layer.
class SummaryQueue {
public:
    using Receiver = std::function<void(std::span<const Summary>)>;

    explicit SummaryQueue(Workspace& workspace) : workspace_(workspace) {}

    /// One summary for each `width` values of `x`, which may be changed as soon as this returns. `previous` is
    /// optional; see `kernels::SummaryJob`.
    void add(const Tensor& x, int64_t width, int64_t vectorsPerDigest, const Tensor& previous, Receiver receiver);

    /// Calls the receivers, in order.
    void deliver();

    /// By this thread in `add`, ever. The benchmark counts it as a cost of tracing.
    static double secondsSpent();

private:
    struct Sheet {
        Tensor bytes;
        int64_t used = 0;
    };
    struct Order {
        size_t sheet;
        Range summaries;
        Receiver receiver;
    };

    size_t sheetFor(Device device, int64_t count);

    Workspace& workspace_;
    std::vector<Sheet> sheets_;
    std::vector<Order> orders_;
};

/// The same at once.
std::vector<Summary> summarize(const Tensor& x, int64_t width, Workspace& workspace, int64_t vectorsPerDigest = 1,
                               const Tensor& previous = {});

/// Of a whole tensor, of floats or integers.
std::uint64_t digestOf(const Tensor& x, Workspace& workspace);

}  // namespace genscope
