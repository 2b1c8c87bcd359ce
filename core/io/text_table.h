#pragma once

#include "core/io/stored_tensor.h"

namespace genscope {

/// The numbers in what `np.savetxt`, pandas or a spreadsheet writes, without titles, headers, comments and index
/// columns. `width` only settles what the text leaves open, such as whether a first column of integers is an index.
StoredTensor readTextTable(const Path& file, std::string_view text, int64_t width);

}  // namespace genscope
