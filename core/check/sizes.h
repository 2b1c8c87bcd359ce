#pragma once

#include "core/check/rule.h"

namespace genscope {

/// What each of these sizes equals in the step, its request and its model: "7 is the number of positions fed". A size
/// that equals nothing known is left out, and one that equals several things gets them all.
std::vector<std::string> explainSizes(const Evidence& seen, const Request* request, std::span<const int64_t> sizes);

/// How many placeholders for this kind of attachment its prompts have.
int64_t countPlaceholders(const Request& request, const ModelInfo& model, const std::string& kind);

}  // namespace genscope
