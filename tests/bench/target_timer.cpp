// What a step costs through a Target, beside the same step in this process. usage: target-timer [MODEL]
#include <algorithm>
#include <chrono>

#include <fmt/format.h>

#include "core/base/scratch.h"
#include "core/engine/generate/session.h"
#include "core/session/debug_session.h"
#include "core/target/engine.h"

namespace genscope {
namespace {

constexpr int kRounds = 8;
constexpr int kSteps = 25;

void addTimes(std::vector<double>& milliseconds, const std::function<void()>& step) {
    for (int count = 0; count < kSteps; ++count) {
        const auto start = std::chrono::steady_clock::now();
        step();
        milliseconds.push_back(
            std::chrono::duration<double, std::milli>(std::chrono::steady_clock::now() - start).count());
    }
}

double medianOf(std::vector<double> values) {
    std::ranges::sort(values);
    return values[values.size() / 2];
}

void compare(const std::string& model) {
    const ScratchFolder scratch;
    const RunOptions options{.maxNewTokens = int64_t{kRounds} * kSteps, .ignoreEos = true};
    const std::vector<Segment> prompt{{.ids = {1, 2, 3}}};
    Session session(loadModel(model, {}), options, scratch.path() / "own.gstrace", int64_t{1} << 30);
    session.loop().append(prompt);
    const auto target = startEngine(thisMachine(), model, {}, false);
    DebugSession driven(target, scratch.path() / "target.gstrace", options);
    const auto step = [&](const std::vector<Segment>& inputs) {
        driven.advance({.from = driven.place(), .inputs = inputs, .options = options}, {}, [](Place) { return false; });
    };
    step(prompt);
    std::vector<double> own;
    std::vector<double> through;
    for (int round = 0; round < kRounds; ++round) {
        addTimes(own, [&] { session.step(); });
        addTimes(through, [&] { step({}); });
    }
    fmt::print("a step takes {:.3f} ms in this process, and {:.3f} ms through a target\n", medianOf(own),
               medianOf(through));
}

}  // namespace
}  // namespace genscope

int main(int argc, char** argv) {
    genscope::compare(argc > 1 ? argv[1] : "");
}
