#pragma once

#include "core/base/error.h"
#include "core/trace/records.h"

namespace genscope {

/// What transformers' `generate` takes from a model's generation_config.json. Its EOS ids are always in force, and so
/// are not here.
struct GenerationConfig {
    static constexpr const char* kFileName = "generation_config.json";

    /// That file, or else config.json, where older checkpoints have these settings.
    static Path fileIn(const Path& folder);
    /// Nothing if the folder has no settings. Throws `InputError` for a value of the wrong type or range.
    static std::optional<GenerationConfig> read(const Path& folder);

    /// `options`, with these settings in the place of theirs. The seed stays.
    RunOptions over(RunOptions options) const;
    /// The settings that `over` would put in force and `options` lack, such as "temperature=0.7".
    std::vector<std::string> unusedBy(const RunOptions& options) const;
    /// Those that `generate` would act on and genscope cannot, such as "num_beams=4".
    std::vector<std::string> unsupported() const;
    /// Those among them that would change the tokens.
    std::vector<std::string> changingTokens() const;

    bool samples = false;
    // The next three count only if it samples. They start as transformers' own defaults.
    double temperature = 1;
    int64_t topK = 50;
    double topP = 1;
    double repetitionPenalty = 1;
    TokenLimits limits;
    std::optional<int64_t> maxNewTokens;
    std::optional<int64_t> maxLength;
    std::optional<int64_t> prefillChunk;
    std::optional<std::string> cache;
    std::vector<std::string> harmless;
    std::vector<std::string> others;
    std::vector<std::string> othersIfSampling;
};

}  // namespace genscope
