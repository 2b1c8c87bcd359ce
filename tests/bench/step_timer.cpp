#include <chrono>
#include <iostream>
#include <numeric>

#include <fmt/format.h>

#include "core/base/scratch.h"
#include "core/check/checker.h"
#include "core/engine/generate/session.h"
#include "kernels/cpu/threads.h"

/// genscope's side of speed.py. usage: step-timer MODEL DEVICE [DTYPE]
/// It answers each line of its input with one of JSON:
///   steps PROMPT STEPS   the seconds of a prefill and of each decode step
///   watching PROMPT STEPS   the same, beside those of a loop with no summaries, trace or rules, taking turns
///   bandwidth            the bytes a second that the kernels' threads can read
namespace genscope {
namespace {

constexpr int64_t kStepsOfTurn = 8;

template <typename Work>
double secondsOf(Work work) {
    const auto started = std::chrono::steady_clock::now();
    work();
    return std::chrono::duration<double>(std::chrono::steady_clock::now() - started).count();
}

RunOptions optionsFor(int64_t steps) {
    return {.maxNewTokens = steps + 1, .ignoreEos = true};
}

Segment promptOf(const LoadedModel& model, int64_t length) {
    std::vector<int64_t> ids(length);
    std::iota(ids.begin(), ids.end(), 3);
    for (int64_t& id : ids) id %= model.info.vocabulary;
    return {.ids = ids};
}

/// With the trace and all the rules, as `genscope-cli run --trace` has it.
struct WatchedRun {
    WatchedRun(const std::shared_ptr<const LoadedModel>& model, int64_t prompt, int64_t steps)
        : session(model, optionsFor(steps), folder.path() / "timed.gstrace") {
        session.loop().append({promptOf(*model, prompt)});
    }

    void step() {
        seconds.push_back(secondsOf([&] {
            StepResult result = session.step();
            if (result.record.error) throw std::runtime_error(result.record.error->message);
            if (firstLogits.empty()) firstLogits = std::move(result.logits);
            checker.add(std::make_shared<StepRecord>(std::move(result.record)), session.model().info,
                        session.lastSegments(), session.lastRequests());
        }));
    }

    ScratchFolder folder;
    Session session;
    Checker checker;
    std::vector<double> seconds;
    std::vector<float> firstLogits;
};

void timeSteps(const std::shared_ptr<const LoadedModel>& model, int64_t prompt, int64_t steps) {
    WatchedRun run(model, prompt, steps);
    while (!run.session.loop().finished()) run.step();
    run.firstLogits.resize(std::min<size_t>(256, run.firstLogits.size()));
    fmt::print(R"({{"seconds": [{}], "logits": [{}]}})", fmt::join(run.seconds, ","), fmt::join(run.firstLogits, ","));
}

void timeWatching(const std::shared_ptr<const LoadedModel>& model, int64_t prompt, int64_t steps) {
    WatchedRun run(model, prompt, steps);
    Loop loop(model, optionsFor(steps));
    loop.append({promptOf(*model, prompt)});
    std::vector<double> bare;
    // A step may read ahead for the next, so each side takes several in a row.
    for (int64_t turn = 1; !loop.finished(); turn = kStepsOfTurn) {
        for (int64_t step = 0; step < turn && !run.session.loop().finished(); ++step) run.step();
        while (bare.size() < run.seconds.size())
            bare.push_back(secondsOf([&] { loop.step({}, {.probe = {.takesSummaries = false}}); }));
    }
    fmt::print(R"({{"watched": [{}], "bare": [{}]}})", fmt::join(run.seconds, ","), fmt::join(bare, ","));
}

/// One word of each cache line of a buffer far larger than the caches, in the best number of streams a thread.
double readBandwidth() {
    constexpr int64_t kLines = int64_t{1} << 23;
    constexpr int64_t kAhead = 16;
    struct alignas(64) Line {
        int64_t word = 1;
    };
    const std::vector<Line> lines(kLines + kAhead);
    double best = 0;
    for (const int64_t streams : {1, 2, 4, 8, 1, 2, 4, 8}) {
        // Not a power of two, or the streams would fight over the same sets of the cache.
        const int64_t length = kLines / streams - 1031;
        const auto read = [&](int64_t begin, int64_t end) {
            int64_t sum = 0;
            for (int64_t first = begin; first < end; ++first) {
                for (int64_t line = first; line < length * streams; line += length) {
                    __builtin_prefetch(&lines[line + kAhead]);
                    sum += lines[line].word;
                }
            }
            if (sum != (end - begin) * streams) throw std::logic_error("lines were missed");
        };
        const double seconds = secondsOf([&] { kernels::cpu::inParallel(length, streams * 16, read); });
        best = std::max(best, static_cast<double>(length * streams * sizeof(Line)) / seconds);
    }
    return best;
}

}  // namespace
}  // namespace genscope

int main(int argc, char** argv) try {
    if (argc != 3 && argc != 4) throw std::runtime_error("usage: step-timer MODEL DEVICE [DTYPE]");
    const auto model = genscope::loadModel(argv[1], {.dtype = argc == 4 ? argv[3] : "", .devices = {argv[2]}});
    for (std::string order; std::cin >> order;) {
        int64_t prompt = 0;
        int64_t steps = 0;
        if (order == "bandwidth") {
            fmt::print("{}", genscope::readBandwidth());
        } else if (std::cin >> prompt >> steps) {
            (order == "watching" ? genscope::timeWatching : genscope::timeSteps)(model, prompt, steps);
        }
        fmt::print("\n");
        std::fflush(stdout);
    }
    return 0;
} catch (const std::exception& error) {
    std::fprintf(stderr, "error: %s\n", error.what());
    return 2;
}
