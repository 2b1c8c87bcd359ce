#pragma once

#include "core/io/stored_tensor.h"
#include "core/io/zip_archive.h"

namespace genscope {

bool isTorchArchive(const ZipArchive& archive);

/// The tensors in what `torch.save` writes, keyed by their dotted path through dicts, lists and objects.
StoredTensors readTorchFile(const ZipArchive& archive);

}  // namespace genscope
