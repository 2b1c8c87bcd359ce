#pragma once

#include "core/base/error.h"
#include "core/trace/records.h"

namespace genscope {

/// What an error calls an option, in words that suit both the window and the command line. The latter adds the flag.
namespace option {

inline constexpr const char* kMaxNewTokens = "the limit of new tokens";
inline constexpr const char* kPrefillChunk = "the prefill chunk";
inline constexpr const char* kMaxCacheLength = "the static cache's length";
inline constexpr const char* kTemperature = "the temperature";
inline constexpr const char* kTopK = "top-k";
inline constexpr const char* kTopP = "top-p";
inline constexpr const char* kRepetitionPenalty = "the repetition penalty";
inline constexpr const char* kShards = "the number of shards";
inline constexpr const char* kDevices = "the list of devices";
inline constexpr const char* kPlan = "the sharding plan";

}  // namespace option

/// Throws `InputError` for a value that is out of range.
void requireValid(const RunOptions& options);

/// The style of each pattern, as a --tp-plan has them. Only the engine knows which styles there are.
std::map<std::string, std::string> readPlanFile(const Path& file);

}  // namespace genscope
