#pragma once

#include "core/trace/records.h"

namespace genscope {

/// Turns `record.batch` into the record's other fields. Throws `std::exception` if its columns do not fit together.
void expandColumns(StepRecord& record);

/// The record of an inference server's step as it is stored, with an outline that does not grow with the batch.
StepRecord withColumns(StepRecord record);

}  // namespace genscope
