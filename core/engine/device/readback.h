#pragma once

#include <functional>
#include <vector>

#include "core/engine/device/workspace.h"
#include "kernels/summaries.h"

namespace genscope {

using kernels::Summary;

/// Gathers all that the host wants of a step on the devices where it lies, and fetches it with one copy from each, so
/// that a GPU is waited for once. A tensor may be changed as soon as it has been asked for. A workspace serves one of
/// these at a time.
class Readback {
public:
    explicit Readback(Workspace& workspace) : workspace_(workspace) {}

    /// See `kernels::SummaryJob`.
    struct Vectors {
        const Tensor& values;
        int64_t width;
        int64_t perDigest = 1;
        Tensor previous;
        bool outlastDelivery = false;  // then a GPU takes them all in one launch
    };

    /// `receiver` gets a span of one summary for each vector.
    template <typename Receiver>
    void summarize(const Vectors& vectors, Receiver receiver) {
        order<Summary>(placeSummaries(vectors), std::move(receiver));
    }

    /// The same for an op on a CPU that takes `count` summaries itself. It is called at once, with where they go.
    template <typename Op, typename Receiver>
    void summarizeIn(Op op, Device device, int64_t count, Receiver receiver) {
        const Place place = reserve(device, count * static_cast<int64_t>(sizeof(Summary)));
        op(at(place).data<Summary>());
        order<Summary>(place, std::move(receiver));
    }

    /// `receiver` gets a span of the values as floats.
    template <typename Receiver>
    void readFloats(const Tensor& x, Receiver receiver) {
        order<float>(placeCopy(x, DType::Float32), std::move(receiver));
    }

    /// `receiver` gets the digest of the whole tensor, of floats or integers.
    template <typename Receiver>
    void digest(const Tensor& x, Receiver receiver) {
        const auto deliverDigest = [receiver](auto parts) { receiver(digestOf(parts)); };
        if (isFloat(x.dtype()) && x.count() > 0) return summarize({x, x.size(-1), x.count()}, deliverDigest);
        order<int64_t>(placeCopy(x, DType::Int64), deliverDigest);
    }

    void makeRoomFor(size_t more) { orders_.reserve(orders_.size() + more); }

    /// Calls the receivers, in order.
    void deliver();

private:
    /// Some bytes of a device's sheet.
    struct Place {
        Device device;
        Range bytes;
    };
    struct Order {
        Place place;
        std::function<void(const void* first, size_t bytes)> receiver;
    };

    /// Summaries that a GPU has yet to be asked for.
    struct Unlaunched {
        Tensor values, previous;
        int64_t width, perDigest;
        Place place;
    };

    template <typename T, typename Receiver>
    void order(Place place, Receiver receiver) {
        orders_.push_back({place, [take = std::move(receiver)](const void* first, size_t bytes) {
                               take(std::span(static_cast<const T*>(first), bytes / sizeof(T)));
                           }});
    }

    static std::uint64_t digestOf(std::span<const Summary> parts);
    static std::uint64_t digestOf(std::span<const int64_t> values);

    Place reserve(Device device, int64_t bytes);
    Tensor at(Place place);
    Place placeCopy(const Tensor& x, DType dtype);
    Place placeSummaries(const Vectors& vectors);
    Place placeOnGpu(const Vectors& vectors);
    void launchSummaries(Device device);

    Workspace& workspace_;
    std::map<Device, int64_t> used_;  // bytes of each sheet
    std::vector<Order> orders_;
    std::map<Device, std::vector<Unlaunched>> unlaunched_;
};

}  // namespace genscope
