#pragma once

#include "core/base/mapped_file.h"

namespace genscope {

inline constexpr const char* kGgufRefusal = "GGUF files are not supported; use the model's safetensors checkpoint";

/// Throws if the file is in a format that people have at hand and genscope does not read, naming it and the way out.
void refuseForeignFormat(const MappedFile& file);

}  // namespace genscope
