#include "app/cli/run_options.h"

#include <algorithm>

#include <fmt/format.h>

#include "core/base/log.h"
#include "core/base/strings.h"
#include "core/io/generation_config.h"
#include "core/io/options.h"

namespace genscope::cli {
namespace {

RunOptions withFlags(const RunArguments& arguments, RunOptions options) {
    const auto take = [](auto& option, const auto& given) {
        if (given) option = *given;
    };
    take(options.cache, arguments.cache);
    take(options.maxCacheLen, arguments.maxCacheLen);
    take(options.prefillChunk, arguments.prefillChunk);
    take(options.maxNewTokens, arguments.maxNewTokens);
    if (arguments.maxNewTokens) options.maxLength.reset();
    take(options.sampling.temperature, arguments.temperature);
    take(options.sampling.topK, arguments.topK);
    take(options.sampling.topP, arguments.topP);
    take(options.sampling.seed, arguments.seed);
    take(options.sampling.repetitionPenalty, arguments.repetitionPenalty);
    options.ignoreEos = options.ignoreEos || arguments.ignoreEos;
    requireValid(options);
    return options;
}

constexpr const char* kWayRound = "To generate without that file's settings, add --no-generation-config";

std::optional<GenerationConfig> configIn(const Path& folder) try {
    return GenerationConfig::read(folder);
} catch (const InputError& error) {
    throw InputError(error.subject(), fmt::format("{}. {}", error.cause(), kWayRound));
}

}  // namespace

LoadOptions LoadArguments::over(LoadOptions options, const PlanReader& readPlan) const {
    options.dtype = dtype.value_or(options.dtype);
    if (tp && tp != options.tp) options.devices.clear();
    options.tp = tp.value_or(options.tp);
    if (devices) options.devices = splitList(*devices);
    if (plan) options.tpPlan = readPlan(*plan);
    return options;
}

RunOptions runOptionsFor(const RunArguments& arguments, const Path& modelFolder, const RunOptions& base) {
    // A run that goes on from a trace has that one's settings.
    if (!arguments.usesGenerationConfig.value_or(!arguments.from)) return withFlags(arguments, base);
    const Path file = GenerationConfig::fileIn(modelFolder);
    auto config = configIn(modelFolder);
    if (!config && !arguments.usesGenerationConfig) return withFlags(arguments, base);
    if (!config)
        throw InputError(modelFolder / GenerationConfig::kFileName,
                         "no such file, so --generation-config has no settings to use");
    // A flag that samples is `do_sample=True`, with which the file's other settings of sampling come into force.
    if (arguments.temperature || arguments.topK || arguments.topP) config->samples = arguments.temperature != 0.0;
    if (!arguments.usesGenerationConfig && !config->changingTokens().empty()) {
        throw InputError(file, fmt::format("genscope cannot apply {}, so its tokens would differ from those of "
                                           "transformers. {}, or --generation-config to use all the others",
                                           fmt::join(config->changingTokens(), ", "), kWayRound));
    }
    if (!config->unsupported().empty()) {
        log::warn(
            fmt::format("{} has settings that genscope cannot apply, so transformers may generate different tokens: {}",
                        file.filename().string(), fmt::join(config->unsupported(), ", ")));
    }
    return withFlags(arguments, config->over(base));
}

}  // namespace genscope::cli
