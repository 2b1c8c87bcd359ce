#include <algorithm>
#include <random>
#include <string_view>

#include "core/check/checker.h"
#include "tests/fuzz/input_file.h"

using namespace genscope;

// Moving bytes only ever breaks SQLite's pages. Changing a few in place reaches the records inside them.
extern "C" size_t LLVMFuzzerCustomMutator(std::uint8_t* data, size_t size, size_t /*room*/, unsigned seed) {
    constexpr std::string_view kNumberLetters = "00112345678999-e";
    std::minstd_rand random(seed);
    if (size == 0) return 0;
    std::uint8_t* at = data + random() % size;
    if (random() % 4 == 0) {
        *at = static_cast<std::uint8_t>(random());
        return size;
    }
    at = std::find_if(at, data + size, [](std::uint8_t byte) { return byte >= '0' && byte <= '9'; });
    for (size_t left = random() % 2 == 0 ? 1 : 3; left > 0 && at < data + size; --left) {
        *at++ = kNumberLetters[random() % kNumberLetters.size()];
    }
    return size;
}

extern "C" int LLVMFuzzerTestOneInput(const std::uint8_t* data, size_t size) {
    return test::readAsFile(data, size, [](const Path& file) {
        const TraceReader trace(file);
        trace.segments();
        trace.pieces(0);
        checkTrace(trace);
        if (std::ranges::any_of(trace.steps(), &StepOutline::isServed)) checkTrace(TraceReader(file, 0, 0));
    });
}
