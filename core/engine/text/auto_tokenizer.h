#pragma once

#include "core/base/json.h"

namespace genscope::text {

/// The pipeline, in the form of a tokenizer.json, that transformers' AutoTokenizer makes of this tokenizer.json or
/// vocab.json and the files beside it. A tokenizer.json with no tokenizer_config.json is taken as it is written.
Json readPipeline(const Path& file);

}  // namespace genscope::text
