#pragma once

#include "core/base/mapped_file.h"

namespace genscope {

/// Throws if the file is in a format that people have at hand and genscope does not read, naming it and the way out.
void refuseForeignFormat(const MappedFile& file);

}  // namespace genscope
