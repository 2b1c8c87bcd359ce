#include "core/io/generation_config.h"

#include <array>
#include <cmath>

#include <fmt/format.h>

#include "core/base/mapped_file.h"
#include "core/io/adapter.h"
#include "core/io/config.h"
#include "core/trace/describe.h"

namespace genscope {
namespace {

/// A setting of `generate` that genscope lacks, and the value, as JSON, with which it does nothing.
struct UnsupportedSetting {
    const char* key;
    const char* neutral = "";
};

constexpr auto kLacking = std::to_array<UnsupportedSetting>({{"num_beams", "1"},
                                                             {"penalty_alpha", "0"},
                                                             {"dola_layers"},
                                                             {"guidance_scale", "1"},
                                                             {"stop_strings", "[]"},
                                                             {"encoder_no_repeat_ngram_size", "0"},
                                                             {"encoder_repetition_penalty", "1"},
                                                             {"force_words_ids", "[]"},
                                                             {"sequence_bias", "[]"},
                                                             {"forced_bos_token_id"},
                                                             {"forced_eos_token_id"},
                                                             {"exponential_decay_length_penalty"},
                                                             {"token_healing", "false"},
                                                             {"watermarking_config"}});

constexpr auto kLackingIfSampling =
    std::to_array<UnsupportedSetting>({{"top_h"}, {"typical_p", "1"}, {"epsilon_cutoff", "0"}, {"eta_cutoff", "0"}});

/// These say how a sound model's tokens are computed, or how often, and not which they are.
constexpr auto kLackingHarmlessly = std::to_array<UnsupportedSetting>({{"num_return_sequences", "1"},
                                                                       {"prompt_lookup_num_tokens"},
                                                                       {"assistant_early_exit"},
                                                                       {"use_mtp", "false"},
                                                                       {"max_time"},
                                                                       {"remove_invalid_values", "false"},
                                                                       {"max_cache_len"}});

std::string spell(const Config& config, const std::string& key) {
    return key + "=" + config.quote(key);
}

std::vector<std::string> activeAmong(std::span<const UnsupportedSetting> settings, const Config& config) {
    std::vector<std::string> active;
    for (const auto& [key, neutral] : settings) {
        const std::string value = config.quote(key);
        if (config.has(key) && value != neutral && value != std::string(neutral) + ".0")
            active.push_back(spell(config, key));
    }
    return active;
}

void readSampling(const Config& config, GenerationConfig& read) {
    read.samples = config.flag("do_sample", false);
    read.temperature = config.number("temperature", read.temperature);
    read.topP = std::min(config.number("top_p", read.topP), 1.0);
    // A file that decodes greedily may hold any number here, such as the -1 that means "all" to vLLM.
    if (read.samples || config.number("top_k", 0) >= 0) read.topK = config.count("top_k", read.topK);
    if (read.samples && (read.temperature < 0 || std::isinf(read.temperature)))
        config.reject("temperature", "expected 0 or more");
    if (read.samples && read.topP < 0) config.reject("top_p", "expected a number from 0 to 1");
    read.repetitionPenalty = config.number("repetition_penalty", 1);
    if (read.repetitionPenalty <= 0 || std::isinf(read.repetitionPenalty))
        config.reject("repetition_penalty", "expected a number above 0");
}

TokenLimits readLimits(const Config& config) {
    const auto countIfAny = [&](const char* key) {
        return config.count(key, 0) > 0 ? std::optional(config.count(key, 0)) : std::nullopt;
    };
    const double minP = config.number("min_p", 0);
    if (!(minP >= 0 && minP <= 1)) config.reject("min_p", "expected a number from 0 to 1");
    return {minP > 0 ? std::optional(minP) : std::nullopt,
            countIfAny("no_repeat_ngram_size"),
            countIfAny("min_new_tokens"),
            config.has("min_new_tokens") ? std::nullopt : countIfAny("min_length"),
            config.integerLists("bad_words_ids"),
            config.integers("suppress_tokens"),
            config.integers("begin_suppress_tokens")};
}

void readCache(const Config& config, GenerationConfig& read) {
    // `generate` takes a checkpoint's "hybrid" for the default.
    const std::string kind = config.text("cache_implementation", "dynamic");
    if (!config.flag("use_cache", true)) {
        read.cache = "none";
    } else if (kind == "static") {
        read.cache = kind;
    } else if (kind != "dynamic" && kind != "hybrid") {
        (kind == "quantized" ? read.others : read.harmless).push_back(spell(config, "cache_implementation"));
    }
    if (config.has("prefill_chunk_size")) read.prefillChunk = config.size("prefill_chunk_size", 1);
}

}  // namespace

std::optional<GenerationConfig> GenerationConfig::read(const Path& folder) {
    const Path file = fileIn(folder);
    if (!isPresent(file)) return std::nullopt;
    const Config config = Config::read(file);
    GenerationConfig read{.limits = readLimits(config),
                          .harmless = activeAmong(kLackingHarmlessly, config),
                          .others = activeAmong(kLacking, config),
                          .othersIfSampling = activeAmong(kLackingIfSampling, config)};
    readSampling(config, read);
    readCache(config, read);
    if (config.has("max_new_tokens")) {
        read.maxNewTokens = config.size("max_new_tokens", 1);
    } else if (config.has("max_length")) {
        read.maxNewTokens = read.maxLength = config.size("max_length", 1);
    }
    const bool saysNothing = read.over({}) == RunOptions() && read.unsupported().empty();
    return saysNothing && file.filename() != kFileName ? std::nullopt : std::optional(read);
}

Path GenerationConfig::fileIn(const Path& folder) {
    const Path own = folderWith(folder, kFileName) / kFileName;
    return isPresent(own) ? own : folderWith(folder, "config.json") / "config.json";
}

RunOptions GenerationConfig::over(RunOptions options) const {
    Sampling& sampling = options.sampling = {.seed = options.sampling.seed};
    if (samples) sampling.temperature = temperature;
    if (samples && topK > 0) sampling.topK = topK;
    if (samples && topP < 1) sampling.topP = topP;
    if (repetitionPenalty != 1) sampling.repetitionPenalty = repetitionPenalty;
    sampling.limits = limits;
    if (!samples) sampling.limits.minP.reset();
    options.maxNewTokens = maxNewTokens.value_or(options.maxNewTokens);
    options.maxLength = maxLength;
    options.cache = cache.value_or(options.cache);
    if (prefillChunk) options.prefillChunk = prefillChunk;
    return options;
}

std::vector<std::string> GenerationConfig::unusedBy(const RunOptions& options) const {
    const RunOptions due = over(options);
    const Sampling& used = options.sampling;
    const bool ranGreedily = isGreedy(used);
    std::vector<std::string> unused;
    const auto note = [&](bool differs, const char* key, const auto& value) {
        if (differs) unused.push_back(fmt::format("{}={}", key, value));
    };
    if (!isGreedy(due.sampling)) {
        note(ranGreedily, "do_sample", true);
        note(temperature != (ranGreedily ? 1 : used.temperature.value_or(1)), "temperature", temperature);
        note(topK != (ranGreedily ? 0 : used.topK.value_or(0)), "top_k", topK);
        note(topP != (ranGreedily ? 1 : used.topP.value_or(1)), "top_p", topP);
    }
    note(repetitionPenalty != 1 && repetitionPenalty != used.repetitionPenalty, "repetition_penalty",
         repetitionPenalty);
    if (due.sampling.limits != used.limits)
        std::ranges::move(describeLimits(due.sampling.limits), std::back_inserter(unused));
    note(due.maxNewTokens != options.maxNewTokens, maxLength ? "max_length" : "max_new_tokens", due.maxNewTokens);
    note(due.cache != options.cache && due.cache == "none", "use_cache", false);
    note(due.cache != options.cache && due.cache != "none", "cache_implementation", due.cache);
    note(due.prefillChunk != options.prefillChunk, "prefill_chunk_size", prefillChunk.value_or(0));
    return unused;
}

std::vector<std::string> GenerationConfig::unsupported() const {
    std::vector<std::string> all = changingTokens();
    all.insert(all.end(), harmless.begin(), harmless.end());
    return all;
}

std::vector<std::string> GenerationConfig::changingTokens() const {
    std::vector<std::string> all = others;
    if (samples) all.insert(all.end(), othersIfSampling.begin(), othersIfSampling.end());
    return all;
}

}  // namespace genscope
