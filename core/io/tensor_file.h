#pragma once

#include "core/io/stored_tensor.h"

namespace genscope {

/// The tensors in a .npy, .npz, .safetensors, .pt, JSON or text file, going by its content and not its name. `width` is
/// what a text table's rows are expected to have.
StoredTensors readTensorFile(const Path& path, int64_t width);

}  // namespace genscope
