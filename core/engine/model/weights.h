#pragma once

#include <functional>
#include <map>
#include <set>

#include "core/base/progress.h"
#include "core/engine/model/architecture.h"
#include "core/io/checkpoint.h"
#include "core/trace/records.h"

namespace genscope {

/// Hands a checkpoint's tensors to the modules, on the devices that they ask for, and counts the bytes.
/// On the CPU a matrix is a view of the mapped file, unless that is wider than the arithmetic: then it is narrowed
/// once.
class Weights {
public:
    /// `Measure` checks every name and shape and reads no data. What it returns must not be computed with.
    enum class Mode : std::uint8_t { Measure, Load };

    /// `onRead` is told the bytes handed out so far.
    Weights(const Checkpoint& checkpoint, const Architecture& architecture, DType dtype, Mode mode,
            std::function<void(int64_t)> onRead = {});

    bool has(const std::string& name) const;
    /// With the prefix that the checkpoint uses for `module.weight`.
    std::string fullName(const std::string& module) const;

    /// The part of the weight that maps the inputs `in` to the outputs `out`.
    Matrix matrix(const LinearSpec& spec, Device device, Range out, Range in, bool withBias);
    Tensor table(const std::string& module, int64_t rows, int64_t width, Device device);
    Norm norm(const NormSpec& spec, Device device);
    /// A small tensor that counts as held by `device`, for use on the host.
    std::vector<float> values(const std::string& name, const Dims& shape, Device device);
    /// A small tensor as float32, each value passed through `change`.
    Tensor floats(const std::string& name, const Dims& shape, Device device, float (*change)(float) = nullptr);
    /// Values that are not in the checkpoint.
    Tensor constant(std::span<const float> values, const Dims& shape, Device device) const;

    /// The bytes handed out since the last call.
    std::vector<Holding> takeHoldings();
    /// What the weights need of each GPU, and under `cpu:0` of the memory that all CPU devices share.
    const std::map<Device, int64_t>& memoryNeeded() const { return needed_; }
    int64_t bytesRead() const { return read_; }
    int64_t parameters() const { return parameters_; }
    std::vector<std::string> unusedNames() const;

private:
    using Entry = StoredTensors::value_type;

    const Entry* find(const std::string& name) const;
    const Entry& require(const std::string& name, const Shape& shape);
    float scaleOf(const Entry& weight);
    DType heldType(DType stored) const;
    Tensor onHost(const Entry& entry, bool isTransposed);
    Tensor place(const Entry& entry, Device device, Range rows, Range columns, bool isTransposed = false);
    void hold(Device device, int64_t bytes);

    const Checkpoint& checkpoint_;
    const Architecture& architecture_;
    DType dtype_;
    Mode mode_;
    std::function<void(int64_t)> onRead_;
    std::set<std::string> used_;
    std::map<std::string, Tensor> onHost_;
    std::map<std::pair<std::string, Device>, Tensor> whole_;
    std::map<Device, int64_t> holdings_;
    std::map<Device, int64_t> needed_;
    int64_t read_ = 0;
    int64_t parameters_ = 0;
};

}  // namespace genscope
