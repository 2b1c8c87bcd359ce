#pragma once

#include "core/base/error.h"
#include "core/compare/settings.h"

/// What two checkpoints' JSON files and templates say differently.
namespace genscope {

/// Their configurations, generation settings, tokenizers and chat templates.
std::vector<Difference> differencesInFiles(const Path& a, const Path& b);

/// The key of config.json that a difference lies under.
std::string topKeyOf(const Difference& difference);

/// Makes `target` a copy of `a`, by links, whose config.json has that key as `b` has it.
void linkWithSetting(const Path& a, const Path& b, const std::string& key, const Path& target);

}  // namespace genscope
