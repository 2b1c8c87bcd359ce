#pragma once

#include "core/io/stored_tensor.h"

namespace genscope {

bool looksLikeJson(std::string_view text);

/// The nested lists of numbers in what `json.dump` writes, keyed by their dotted path.
StoredTensors readJsonLists(const Path& file, std::string_view text);

}  // namespace genscope
