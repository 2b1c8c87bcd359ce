#include "app/cli/run_options.h"

#include <algorithm>

#include <fmt/format.h>

#include "core/base/log.h"
#include "core/io/generation_config.h"
#include "core/io/options.h"

namespace genscope::cli {
namespace {

RunOptions withFlags(const RunArguments& arguments, RunOptions options) {
    const auto take = [](auto& option, const auto& given) {
        if (given) option = *given;
    };
    take(options.cache, arguments.cache);
    take(options.maxCacheLength, arguments.maxCacheLength);
    take(options.prefillChunk, arguments.prefillChunk);
    take(options.maxNewTokens, arguments.maxNewTokens);
    take(options.sampling.temperature, arguments.temperature);
    take(options.sampling.topK, arguments.topK);
    take(options.sampling.topP, arguments.topP);
    take(options.sampling.seed, arguments.seed);
    take(options.sampling.repetitionPenalty, arguments.repetitionPenalty);
    options.ignoreEos = options.ignoreEos || arguments.ignoreEos;
    requireValid(options);
    return options;
}

void warnOfUnsupported(const GenerationConfig& config) {
    if (config.unsupported().empty()) return;
    log::warn(fmt::format("{} has settings that genscope cannot apply, so transformers may generate otherwise: {}",
                          GenerationConfig::kFileName, fmt::join(config.unsupported(), ", ")));
}

void warnOfUnused(const RunArguments& arguments, const Path& folder, const RunOptions& options) try {
    const auto config = GenerationConfig::read(folder);
    if (!config) return;
    // A setting that a flag replaces is unused on purpose.
    const std::vector<std::string> replaced = config->unusedBy(withFlags(arguments, config->over(options)));
    std::vector<std::string> unused = config->unusedBy(options);
    std::erase_if(unused, [&](const std::string& setting) { return std::ranges::count(replaced, setting) > 0; });
    if (!unused.empty()) {
        log::warn(fmt::format("{} has settings that are not in use: {}. Add --generation-config to use them",
                              GenerationConfig::kFileName, fmt::join(unused, ", ")));
    }
    warnOfUnsupported(*config);
} catch (const InputError& error) {
    log::warn(fmt::format("{}. Its settings are not in use", error.what()));
}

}  // namespace

RunOptions runOptionsFor(const RunArguments& arguments, const Path& modelFolder, const RunOptions& base) {
    if (!arguments.usesGenerationConfig) {
        RunOptions options = withFlags(arguments, base);
        warnOfUnused(arguments, modelFolder, options);
        return options;
    }
    auto config = GenerationConfig::read(modelFolder);
    if (!config) {
        throw InputError(modelFolder / GenerationConfig::kFileName,
                         "no such file, so --generation-config has no settings to use");
    }
    // A flag that samples is `do_sample=True`, with which the file's other settings of sampling come into force.
    if (arguments.temperature || arguments.topK || arguments.topP) config->samples = arguments.temperature != 0.0;
    warnOfUnsupported(*config);
    return withFlags(arguments, config->over(base));
}

}  // namespace genscope::cli
