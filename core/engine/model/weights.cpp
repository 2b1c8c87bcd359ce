#include "core/engine/model/weights.h"

#include <cstring>
#include <utility>

#include <fmt/format.h>

#include "core/engine/device/ops.h"

namespace genscope {
namespace {

bool isAligned(const char* data, DType dtype) {
    return reinterpret_cast<std::uintptr_t>(data) % sizeOf(dtype) == 0;
}

/// Brings the pages in now, under the progress bar, and not during the first step.
void touch(std::string_view bytes) {
    constexpr size_t kPage = 4096;
    for (size_t at = 0; at < bytes.size(); at += kPage)
        static_cast<void>(*static_cast<const volatile char*>(&bytes[at]));
}

/// A view where the file's offset suits the type, and otherwise a copy.
Tensor viewOf(const StoredTensor& stored) {
    const Bytes bytes = stored.bytes();
    const Dims shape(stored.shape);
    const char* first = bytes.view.data();
    if (isAligned(first, *stored.dtype)) return Tensor::borrow({}, *stored.dtype, shape, first, bytes.owner);
    Tensor copy = Tensor::allocate({}, *stored.dtype, shape);
    std::memcpy(copy.data(), bytes.view.data(), copy.bytes());
    return copy;
}

}  // namespace

Weights::Weights(const Checkpoint& checkpoint, const Architecture& architecture, DType dtype, Mode mode,
                 std::function<void(int64_t)> onRead)
    : checkpoint_(checkpoint), architecture_(architecture), dtype_(dtype), mode_(mode), onRead_(std::move(onRead)) {}

const Weights::Entry* Weights::find(const std::string& name) const {
    const StoredTensors& tensors = checkpoint_.tensors;
    for (const std::string& prefix : architecture_.prefixes) {
        if (const auto found = tensors.find(prefix + name); found != tensors.end()) return &*found;
    }
    const auto bare = tensors.find(name);
    return bare == tensors.end() ? nullptr : &*bare;
}

bool Weights::has(const std::string& name) const {
    return find(name) != nullptr;
}

std::string Weights::fullName(const std::string& module) const {
    constexpr std::string_view kSuffix = ".weight";
    const Entry* entry = find(module + std::string(kSuffix));
    if (entry == nullptr) return architecture_.prefixes.front() + module;
    return entry->first.substr(0, entry->first.size() - kSuffix.size());
}

const Weights::Entry& Weights::require(const std::string& name, const Shape& shape) {
    const Entry* entry = find(name);
    if (entry == nullptr) {
        throw InputError(checkpoint_.folder,
                         fmt::format("config.json calls for the tensor {}, which its weights lack", name));
    }
    const StoredTensor& stored = entry->second;
    if (stored.shape != shape) {
        throw InputError(stored.file, fmt::format("{} has the shape {}, but config.json calls for {}", entry->first,
                                                  formatShape(stored.shape), formatShape(shape)));
    }
    if (!stored.holdsFloats()) {
        throw InputError(stored.file, fmt::format("{} has the type {}; the only quantisation that genscope runs is "
                                                  "ModelOpt's FP8",
                                                  entry->first, stored.typeName));
    }
    if (used_.insert(entry->first).second) parameters_ += Dims(shape).product();
    return *entry;
}

float Weights::scaleOf(const Entry& weight) {
    if (sizeOf(*weight.second.dtype) > 1) return 1;
    const std::string name = weight.first + "_scale";
    const auto scale = checkpoint_.tensors.find(name);
    if (scale == checkpoint_.tensors.end() || !scale->second.holdsFloats() || checkedCount(scale->second.shape) != 1) {
        throw InputError(weight.second.file,
                         fmt::format("{} is 8-bit, so it needs the scalar {}, as ModelOpt writes", weight.first, name));
    }
    used_.insert(name);
    return scale->second.toFloats().front();
}

DType Weights::heldType(DType stored) const {
    return sizeOf(stored) > sizeOf(dtype_) ? dtype_ : stored;
}

Tensor Weights::onHost(const Entry& entry, bool isTransposed) {
    const auto [known, isNew] = onHost_.try_emplace(entry.first);
    if (!isNew) return known->second;
    const StoredTensor& stored = entry.second;
    const DType held = heldType(*stored.dtype);
    const Dims shape(stored.shape);
    needed_[Device{}] += shape.product() * sizeOf(held);
    if (mode_ == Mode::Measure) {
        known->second = Tensor::borrow({}, held, shape, stored.bytes().view.data());
    } else if (held == *stored.dtype) {
        touch(stored.bytes().view);
        known->second = viewOf(stored);
    } else {
        // A copy can have the layout that the kernels read fastest, where each output's weights lie together.
        known->second = isTransposed ? Tensor::allocate({}, held, {shape[1], shape[0]}).transposed(0, 1)
                                     : Tensor::allocate({}, held, shape);
        ops::copy(viewOf(stored), known->second);
    }
    return known->second;
}

Tensor Weights::place(const Entry& entry, Device device, Range rows, Range columns, bool isTransposed) {
    const StoredTensor& stored = entry.second;
    const Dims shape{rows.size(), columns.size()};
    const bool isWhole = shape.toShape() == stored.shape;
    if (isWhole && whole_.contains({entry.first, device})) return whole_.at({entry.first, device});

    const DType held = heldType(*stored.dtype);
    hold(device, shape.product() * sizeOf(held));
    Tensor placed;
    if (!device.isCuda) {
        placed = onHost(entry, isTransposed).seenFrom(device).narrow(0, rows).narrow(1, columns);
    } else if (mode_ == Mode::Load) {
        placed = Tensor::allocate(device, held, shape);
        ops::transfer(viewOf(stored).narrow(0, rows).narrow(1, columns), placed);
    }
    if (isWhole) whole_[{entry.first, device}] = placed;
    return placed;
}

void Weights::hold(Device device, int64_t bytes) {
    holdings_[device] += bytes;
    if (device.isCuda) needed_[device] += bytes;
    read_ += bytes;
    if (onRead_) onRead_(read_);
}

Matrix Weights::matrix(const LinearSpec& spec, Device device, Range out, Range in, bool withBias) {
    const int64_t storedOut = spec.out * spec.fusedCount;
    const Range part{spec.fusedIndex * spec.out + out.begin, spec.fusedIndex * spec.out + out.end};
    const Entry& entry =
        require(spec.name + ".weight", spec.transposed ? Shape{spec.in, storedOut} : Shape{storedOut, spec.in});
    Matrix matrix{
        spec.transposed ? place(entry, device, in, part, true).transposed(0, 1) : place(entry, device, part, in),
        scaleOf(entry)};
    if (spec.bias && withBias) {
        const std::vector<float> bias = require(spec.name + ".bias", {storedOut}).second.toFloats();
        hold(device, part.size() * sizeOf(DType::Float32));
        matrix.bias = constant(std::span(bias).subspan(part.begin, part.size()), {part.size()}, device);
    }
    return matrix;
}

Tensor Weights::table(const std::string& module, int64_t rows, int64_t width, Device device) {
    const Entry& entry = require(module + ".weight", {rows, width});
    if (sizeOf(*entry.second.dtype) == 1) {
        throw InputError(entry.second.file, entry.first + " is 8-bit, and genscope runs only linear layers that way");
    }
    return place(entry, device, {0, rows}, {0, width});
}

Norm Weights::norm(const NormSpec& spec, Device device) {
    const auto plusOne = [](float value) { return value + 1; };
    const bool addsOne = spec.kind == NormSpec::Kind::RmsPlusOne;
    return {floats(spec.name + ".weight", {spec.width}, device, addsOne ? +plusOne : nullptr),
            spec.kind == NormSpec::Kind::Layer ? floats(spec.name + ".bias", {spec.width}, device) : Tensor(),
            spec.epsilon, spec.groups};
}

std::vector<float> Weights::values(const std::string& name, const Dims& shape, Device device) {
    const Entry& entry = require(name, shape.toShape());
    hold(device, shape.product() * sizeOf(DType::Float32));
    return mode_ == Mode::Load ? entry.second.toFloats() : std::vector<float>();
}

Tensor Weights::floats(const std::string& name, const Dims& shape, Device device, float (*change)(float)) {
    std::vector<float> stored = values(name, shape, device);
    if (change != nullptr) std::ranges::transform(stored, stored.begin(), change);
    return constant(stored, shape, device);
}

Tensor Weights::constant(std::span<const float> values, const Dims& shape, Device device) const {
    if (mode_ == Mode::Measure) return Tensor::borrow(device, DType::Float32, shape, this);
    Tensor tensor = Tensor::allocate(device, DType::Float32, shape);
    ops::write(values, tensor);
    return tensor;
}

std::vector<Holding> Weights::takeHoldings() {
    std::vector<Holding> holdings;
    for (const auto& [device, bytes] : std::exchange(holdings_, {})) holdings.push_back({device.name(), bytes});
    return holdings;
}

std::vector<std::string> Weights::unusedNames() const {
    std::vector<std::string> unused;
    for (const auto& entry : checkpoint_.tensors) {
        const std::string& name = entry.first;
        const auto isPart = [&](const std::string& part) { return name.find(part) != std::string::npos; };
        const bool isDerived = name.ends_with("inv_freq") || (checkpoint_.isFp8 && name.ends_with("_scale"));
        if (!used_.contains(name) && !isDerived && std::ranges::none_of(architecture_.skipped, isPart))
            unused.push_back(name);
    }
    return unused;
}

}  // namespace genscope
