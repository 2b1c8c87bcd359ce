#include <cmath>

#include <fmt/format.h>

#include "core/check/checker.h"
#include "core/engine/device/cuda_ops.h"
#include "core/engine/device/ops.h"
#include "core/engine/device/trials.h"
#include "core/engine/generate/session.h"

/// Holds a GPU to the CPU: the built-in model, and any model named as an argument, in each dtype, cache and placement.
/// usage: gpu-check [--device NAME] [MODEL...]
namespace genscope {
namespace {

constexpr int kSkipped = 77;
constexpr int kSteps = 12;

struct Outcome {
    std::vector<float> logits;
    std::string firstFinding;
    int64_t waitsOfLastStep = 0;
};

Outcome generate(const std::string& name, const LoadOptions& load, const RunOptions& options,
                 const std::string& fault = "") {
    const auto model = loadModel(name, load);
    Session session(model, options);
    // A step of over eight positions goes to LibTorch's attention and to cuBLAS.
    session.loop().append({{.ids = {5, 9, 14, 20, 7, 11, 30, 12, 25, 6, 18, 13, 27}}, {.row = 1, .ids = {8, 6, 21}}});
    Checker checker;
    Outcome outcome;
    for (int step = 0; step < kSteps; ++step) {
        const int64_t waitsBefore = ops::copiesToHost();
        // The same tokens on every device, whatever rounding does to a near tie.
        const StepResult result =
            session.step({fault, {fmt::format("choose row=0 token={}", 10 + step), "choose row=1 token=4"}});
        outcome.waitsOfLastStep = ops::copiesToHost() - waitsBefore;
        checker.add(std::make_shared<StepRecord>(result.record), model->info, session.lastSegments(),
                    session.lastRequests());
        std::ranges::copy(result.logits, std::back_inserter(outcome.logits));
    }
    const Verdict verdict = checker.verdict();
    if (!verdict.findings.empty())
        outcome.firstFinding = verdict.findings[0].rule + ": " + messageOf(verdict.findings[0]);
    return outcome;
}

double relativeError(const std::vector<float>& got, const std::vector<float>& due) {
    if (got.size() != due.size()) return HUGE_VAL;
    double error = 0;
    double size = 0;
    for (size_t index = 0; index < due.size(); ++index) {
        error += std::pow(got[index] - due[index], 2);
        size += std::pow(due[index], 2);
    }
    return std::sqrt(error / size);
}

int failuresOf(const std::string& name, const std::string& device) {
    int failures = 0;
    const auto say = [&](bool passed, const std::string& what) {
        fmt::print("{} {}: {}\n", passed ? "ok  " : "FAIL", name.empty() ? "built-in demo" : name, what);
        failures += passed ? 0 : 1;
    };
    for (const RunOptions& options : {RunOptions{}, RunOptions{.cache = "static", .prefillChunk = 3}}) {
        const Outcome onHost = generate(name, {"float32", {"cpu:0"}}, options);
        for (const auto& [load, tolerance] :
             std::vector<std::pair<LoadOptions, double>>{{{"float32", {device}}, 1e-4},
                                                         {{"float16", {device}}, 0.02},
                                                         {{"bfloat16", {device}}, 0.1},
                                                         {{"float32", {"cpu:0", device}}, 1e-4}}) {
            const Outcome there = generate(name, load, options);
            const double error = relativeError(there.logits, onHost.logits);
            say(error <= tolerance && there.firstFinding.empty(),
                fmt::format("{} on {}, {} cache, off by {:.1e} {}", load.dtype, fmt::join(load.devices, ","),
                            options.cache, error, there.firstFinding));
        }
    }
    // Another model may have experts, whose routers are waited for too, or no attention on the second device.
    if (!name.empty()) return failures;
    say(generate(name, {"", {device}}, {}).waitsOfLastStep == 1, "a decode step is waited for once");
    say(generate(name, {"float32", {"cpu:0", device}}, {}, "nested-mask-on-host")
            .firstFinding.starts_with("device-mismatch"),
        "a mask left on the host is caught");
    return failures;
}

/// Many more trials than the program makes on first use.
int kernelFailures(Device gpu) {
    constexpr std::uint32_t kSeeds = 50;
    if (!cuda::kernelsWork(gpu)) {
        fmt::print("FAIL the CUDA kernels were not built, or disagree with LibTorch\n");
        return 1;
    }
    int failures = 0;
    for (const DType dtype : {DType::Float32, DType::BFloat16, DType::Float16}) {
        for (std::uint32_t seed = 0; seed < kSeeds; ++seed) {
            for (const trials::Outcome& outcome : trials::compareCudaKernels(gpu, dtype, seed)) {
                if (outcome.agrees()) continue;
                fmt::print("FAIL {} in {}, seed {}: off by {:.1e}\n", outcome.kernel, nameOf(dtype), seed,
                           outcome.error);
                ++failures;
            }
        }
    }
    if (failures == 0) fmt::print("ok   the CUDA kernels agree with LibTorch\n");
    return failures;
}

int check(std::vector<std::string> arguments) {
    std::string device = "cuda:0";
    if (arguments.size() >= 2 && arguments[0] == "--device") {
        device = arguments[1];
        arguments.erase(arguments.begin(), arguments.begin() + 2);
    } else if (cudaDeviceCount() == 0) {
        fmt::print("There is no GPU here, so nothing was checked.\n");
        return kSkipped;
    }
    int failures = Device::parse(device).isCuda ? kernelFailures(Device::parse(device)) : 0;
    arguments.insert(arguments.begin(), "");
    for (const std::string& name : arguments) {
        try {
            failures += failuresOf(name, device);
        } catch (const std::exception& error) {
            fmt::print("FAIL {}: {}\n", name, error.what());
            ++failures;
        }
    }
    return failures == 0 ? 0 : 1;
}

}  // namespace
}  // namespace genscope

int main(int argc, char** argv) {
    std::setvbuf(stdout, nullptr, _IOLBF, 0);  // a crash must not take the lines before it along
    try {
        return genscope::check({argv + 1, argv + argc});
    } catch (const std::exception& error) {
        std::fprintf(stderr, "error: %s\n", error.what());
        return 2;
    }
}
