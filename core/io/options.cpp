#include "core/io/options.h"

#include <cmath>

#include "core/base/error.h"
#include "core/io/config.h"

namespace genscope {

void requireValid(const RunOptions& options) {
    const auto require = [](bool met, const char* name, const std::string& expected) {
        if (!met) throw InputError(name, "expected " + expected);
    };
    const Sampling& sampling = options.sampling;
    const double temperature = sampling.temperature.value_or(1);
    const double penalty = sampling.repetitionPenalty.value_or(1);
    require(options.maxNewTokens >= 1, option::kMaxNewTokens, "1 or more");
    require(options.prefillChunk.value_or(1) >= 1, option::kPrefillChunk, "1 or more");
    require(Range{1, int64_t{1} << 31}.contains(options.maxCacheLen.value_or(1)), option::kMaxCacheLength,
            "1 to 2147483647");
    require(temperature >= 0 && std::isfinite(temperature), option::kTemperature, "0 or more");
    require(sampling.topK.value_or(0) >= 0, option::kTopK, "0 (no limit) or more");
    require(sampling.topP.value_or(1) >= 0 && sampling.topP.value_or(1) <= 1, option::kTopP, "a number from 0 to 1");
    require(sampling.limits.minP.value_or(0) >= 0 && sampling.limits.minP.value_or(0) <= 1, "min_p",
            "a number from 0 to 1");
    require(penalty > 0 && std::isfinite(penalty), option::kRepetitionPenalty, "a number above 0, where 1 is none");
}

std::map<std::string, std::string> readPlanFile(const Path& file) {
    const Config config = Config::read(file);
    std::map<std::string, std::string> plan;
    for (const std::string& pattern : config.keys()) plan[pattern] = config.text(pattern);
    // No plan at all means the default one, whereas an empty file names no module.
    if (plan.empty()) plan["*"] = "replicate";
    return plan;
}

}  // namespace genscope
