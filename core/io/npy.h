#pragma once

#include "core/base/mapped_file.h"
#include "core/io/stored_tensor.h"
#include "core/io/zip_archive.h"

namespace genscope {

bool looksLikeNpy(std::string_view bytes);

/// What `np.save` writes: header versions 1 to 3, either byte order, C or Fortran order.
StoredTensor readNpy(const MappedFile& file);

/// What `np.savez` and `np.savez_compressed` write.
StoredTensors readNpz(const ZipArchive& archive);

void writeNpy(const Path& path, const FloatArray& array);

}  // namespace genscope
