#include "core/trace/vocabulary.h"

#include <charconv>

#include "core/base/strings.h"

namespace genscope {
namespace {

std::string settingOf(const Request& request, const std::string& name) {
    const auto found = request.settings.find(name);
    return found == request.settings.end() ? "" : found->second;
}

Decoding::Strategy strategyOf(const Request& request) {
    using enum Decoding::Strategy;
    const std::string mode = settingOf(request, "mode");
    if (mode == "greedy_search") return Greedy;
    if (mode == "assisted_generation") return Drafts;
    if (mode == "custom") return Custom;
    return mode.starts_with("beam") || numberIn(request.settings, "num_beams") > 1 ? Beams : Other;
}

Sampling samplingOf(const Request& request) {
    Sampling sampling{.repetitionPenalty = numberIn(request.settings, "repetition_penalty")};
    if (numberIn(request.settings, setting::kSamples) != 1) return sampling;
    sampling.temperature = numberIn(request.settings, setting::kTemperature).value_or(1);
    sampling.topK = parseInteger(settingOf(request, "top_k"));
    sampling.topP = numberIn(request.settings, setting::kTopP);
    return sampling;
}

}  // namespace

std::optional<double> numberIn(const std::map<std::string, std::string>& settings, const std::string& name) {
    const auto found = settings.find(name);
    if (found == settings.end()) return std::nullopt;
    const std::string& text = found->second;
    if (text == "True" || text == "False") return text == "True" ? 1 : 0;
    double value = 0;
    const bool isNumber = std::from_chars(text.data(), text.data() + text.size(), value).ec == std::errc();
    return isNumber ? std::optional(value) : std::nullopt;
}

Decoding decodingOf(const Request& request) {
    const bool hasProcessors = request.settings.contains("processors");
    return {.strategy = strategyOf(request),
            .sampling = samplingOf(request),
            .processors = hasProcessors ? std::optional(settingOf(request, "processors")) : std::nullopt,
            .pad = parseInteger(settingOf(request, "pad_token_id")),
            .hasOtherCriteria = !settingOf(request, "criteria").empty(),
            .wasGivenCriteria = request.given.contains("stopping_criteria"),
            .hasDefaultLimit = settingOf(request, "limit") == "default",
            .omitsSpecialTokens = request.given.contains("add_special_tokens")};
}

bool hasDrafts(const Request& request) {
    return settingOf(request, "mode") == "assisted_generation";
}

std::string firstUserOf(const Request& request, const std::string& className) {
    return settingOf(request, "reused " + className);
}

}  // namespace genscope
