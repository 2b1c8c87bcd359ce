#pragma once

#include "core/trace/records.h"

/// A trace names settings and inputs as transformers does, whichever library made it. Only this file knows those words.
namespace genscope {

/// The paths of the inputs that every library has in some form.
namespace input {
inline constexpr const char* kIds = "input_ids";
inline constexpr const char* kEmbeddings = "inputs_embeds";
inline constexpr const char* kPositions = "position_ids";
inline constexpr const char* kSlots = "cache_position";
inline constexpr const char* kMask = "attention_mask";
}  // namespace input

/// The names of the settings that rules quote.
namespace setting {
inline constexpr const char* kSamples = "do_sample";
inline constexpr const char* kTemperature = "temperature";
inline constexpr const char* kTopP = "top_p";
inline constexpr const char* kMaxLength = "max_length";
inline constexpr const char* kMaxNewTokens = "max_new_tokens";

/// Those that a library has no reason to adjust.
inline constexpr std::array kFixed{kSamples,
                                   kTemperature,
                                   "top_k",
                                   kTopP,
                                   "min_p",
                                   "typical_p",
                                   "num_beams",
                                   "length_penalty",
                                   kMaxNewTokens,
                                   "min_new_tokens",
                                   "repetition_penalty",
                                   "no_repeat_ngram_size"};
}  // namespace setting

/// True counts as 1. Nothing if there is no such setting, or it is no number.
std::optional<double> numberIn(const std::map<std::string, std::string>& settings, const std::string& name);

/// How a request's tokens are chosen, and what may stop it.
struct Decoding {
    enum class Strategy : std::uint8_t { Other, Greedy, Beams, Drafts, Custom };

    Strategy strategy = Strategy::Other;
    Sampling sampling;
    std::optional<std::string> processors;  // their names, if the library has any such thing
    std::optional<int64_t> pad;
    bool hasOtherCriteria = false;  // for stopping, beside the EOS and the length
    bool wasGivenCriteria = false;
    bool hasDefaultLimit = false;     // nobody chose the limit of new tokens
    bool omitsSpecialTokens = false;  // the tokenizer was told to add none
};

Decoding decodingOf(const Request& request);
bool hasDrafts(const Request& request);
/// The request that an object of this class first served, if this one reuses it. Empty otherwise.
std::string firstUserOf(const Request& request, const std::string& className);

}  // namespace genscope
