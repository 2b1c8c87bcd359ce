#pragma once

#include "core/base/error.h"

namespace genscope {

enum class FileKind { Model, Embeddings, Trace };

/// What the user means by dropping this path. It need not be sound: opening it says what is wrong.
FileKind kindOfFile(const Path& path);

}  // namespace genscope
