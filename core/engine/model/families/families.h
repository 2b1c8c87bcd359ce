#pragma once

#include "core/engine/model/architecture.h"
#include "core/io/config.h"

namespace genscope {

/// Picks the family by `model_type`. An unknown family or option is refused by name.
Architecture readArchitecture(const Config& config);

/// Each maps a config onto the shared modules. Defaults are those of transformers' config class.
namespace families {
Architecture gemma3(const Config& whole);
Architecture gpt2(const Config& config);
Architecture llama(const Config& config);
Architecture mamba(const Config& config);
Architecture mamba2(const Config& config);
Architecture mistral(const Config& config);
Architecture nemotronH(const Config& config);
Architecture qwen2(const Config& config);
Architecture qwen3(const Config& config);
Architecture qwen3Vl(const Config& whole);
}  // namespace families

}  // namespace genscope
