#pragma once

#include <string>
#include <vector>

#include "core/base/error.h"

namespace genscope {

/// The folder that the user means by a folder, any file in one, or a name in the local Hugging Face cache.
Path findModelFolder(const std::string& model);

/// "openai-community/gpt2" for a snapshot in the Hugging Face cache; otherwise the folder's own name.
std::string modelNameOf(const Path& folder);

/// The names of the models in the local Hugging Face cache that have a config, in order.
std::vector<std::string> cachedModelNames();

/// Where the built-in model and its soft prompts are installed.
Path demoModelFolder();

}  // namespace genscope
