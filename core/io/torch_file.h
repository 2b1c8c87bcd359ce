#pragma once

#include "core/io/stored_tensor.h"
#include "core/io/zip_archive.h"

namespace genscope {

bool isTorchArchive(const ZipArchive& archive);

/// The tensors in what `torch.save` writes, keyed by their dotted path through dicts, lists and objects.
StoredTensors readTorchFile(const ZipArchive& archive);

/// The same for the format from before PyTorch 1.6, in which GPT-2 was published.
bool looksLikeOldTorchFile(std::string_view bytes);
StoredTensors readOldTorchFile(const MappedFile& file);

}  // namespace genscope
