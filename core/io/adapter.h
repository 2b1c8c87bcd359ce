#pragma once

#include "core/io/stored_tensor.h"

/// A folder that PEFT has saved a LoRA in. It stands for its base model with the adapter merged in.
namespace genscope {

/// Nothing unless the folder holds a LoRA and no model of its own. Throws `InputError` if the base is not here.
std::optional<Path> baseModelOf(const Path& folder);

/// Where a model's file of that name is: in its own folder, or else in its base model's.
Path folderWith(const Path& folder, const char* name);

/// Each merged weight is computed in float32 when its bytes are asked for. Throws `Unsupported` for a kind of LoRA
/// that takes more than a product.
void mergeAdapter(const Path& folder, const StoredTensors& adapter, StoredTensors& weights);

}  // namespace genscope
