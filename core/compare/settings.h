#pragma once

#include "core/trace/records.h"

/// What two runs were asked to do: their packages, configurations, tokenizers, settings and prompts.
namespace genscope {

struct Difference {
    std::string kind;  // package, config, tokenizer, template, setting or weight
    std::string name;
    std::optional<std::string> a;  // nothing where that side lacks it
    std::optional<std::string> b;
    std::string effect;  // what follows its name in a sentence, if that is known
    bool isFault = false;
    std::optional<float> rounding;  // the error of a weight that is only rounded
};

using Settings = std::map<std::string, std::string>;

std::vector<Difference> differencesOf(const std::string& kind, const Settings& a, const Settings& b);

/// Releases move a key into an object and out again, so a key counts as the same if its last word and its values are.
/// With `needsBoth`, one that only one side knows of is left out.
std::vector<Difference> configDifferences(const Settings& a, const Settings& b, bool needsBoth);

/// "rope_theta is 10000 in the second, and 500000 in the first"
std::string describeChange(const Difference& difference);

/// The last word of the key that has this number. Empty if there is none, or if several words have it.
std::string keyWithValue(const Settings& config, double value);

/// Whether a key of a configuration can change what attention computes, or what anything else does.
bool concernsAttention(const std::string& key);

}  // namespace genscope
