#include "app/engine/device_self_test.h"

#include <cmath>

#include "core/engine/device/ops.h"
#include "core/engine/device/torch/ops.h"
#include "core/engine/device/trials.h"
#include "core/engine/generate/session.h"

namespace genscope::cli {
namespace {

Tensor copyOn(Device device, DType dtype, const Tensor& x) {
    Tensor copy = Tensor::allocate(device, dtype, x.shape());
    ops::transfer(x, copy);
    return copy;
}

/// With the heads of a large model, which decide the backend, and a causal mask with some padding.
double attentionError(Device device, DType dtype, int64_t fed) {
    constexpr int64_t kKeys = 77, kPadding = 3, kHeads = 8, kKvHeads = 2, kWidth = 128;
    trials::RandomOperands draw({}, 0);
    const Tensor queries = draw.dense(dtype, {1, fed, kHeads, kWidth});
    const Tensor keys = draw.dense(dtype, {1, kKvHeads, kKeys, kWidth});
    const Tensor values = draw.dense(dtype, keys.shape());
    std::vector<int64_t> ends;
    for (int64_t end = kKeys - fed + 1; end <= kKeys; ++end) ends.insert(ends.end(), {kPadding, end});
    const Tensor runs = Tensor::borrow({}, DType::Int64, {1, fed, 1, 2}, ends.data());

    const auto resultOf = [&](auto attend, Device where, DType type) {
        Tensor out = Tensor::allocate(where, type, queries.shape());
        attend(copyOn(where, type, queries), copyOn(where, type, keys), copyOn(where, type, values),
               Mask{copyOn(where, DType::Int64, runs), kKeys}, HeadMap{0, kHeads / kKvHeads}, 0.25, out);
        return out;
    };
    return trials::errorOf(resultOf(ops::attend, device, dtype), resultOf(libtorch::attend, {}, DType::Float32));
}

/// Of a prefill and two decode steps.
std::vector<float> logitsOn(Device device, DType dtype, const std::string& cache) {
    Session session(loadModel("", {nameOf(dtype), {device.name()}}), {.cache = cache});
    session.loop().append({{.ids = {5, 9, 14, 20, 7, 11, 30}}});
    std::vector<float> logits;
    for (int step = 0; step < 3; ++step) {
        // The same token on every device, whatever rounding does to a near tie.
        const StepResult result = session.step({"", {"choose row=0 token=10"}});
        if (result.record.error) throw std::runtime_error("a step failed: " + result.record.error->message);
        logits.insert(logits.end(), result.logits.begin(), result.logits.end());
    }
    return logits;
}

double relativeError(const std::vector<float>& got, const std::vector<float>& due) {
    double error = 0;
    double size = 0;
    for (size_t index = 0; index < due.size(); ++index) {
        error += std::pow(got.at(index) - due[index], 2);
        size += std::pow(due[index], 2);
    }
    return std::isnan(error) ? HUGE_VAL : std::sqrt(error / size);
}

}  // namespace

std::vector<DeviceSelfTest> runSelfTestsOn(Device device) {
    const std::vector<float> due = logitsOn({}, DType::Float32, "none");
    std::vector<DeviceSelfTest> done;
    for (const auto& [dtype, tolerance] :
         {std::pair{DType::Float32, 1e-4}, {DType::BFloat16, 0.1}, {DType::Float16, 0.02}}) {
        if (!device.isCuda && dtype != DType::Float32) break;
        const std::string name = nameOf(dtype);
        done.push_back({"attention in prefill", name, attentionError(device, dtype, 40), trials::toleranceOf(dtype)});
        done.push_back({"attention in decode", name, attentionError(device, dtype, 1), trials::toleranceOf(dtype)});
        done.push_back({"whole steps", name, relativeError(logitsOn(device, dtype, "dynamic"), due), tolerance});
    }
    return done;
}

}  // namespace genscope::cli
