#pragma once

#include "core/base/mapped_file.h"
#include "core/io/stored_tensor.h"

namespace genscope {

bool looksLikeSafetensors(std::string_view bytes);

/// Each tensor's bytes are a checked slice of the mapping.
StoredTensors readSafetensors(const MappedFile& file);

}  // namespace genscope
