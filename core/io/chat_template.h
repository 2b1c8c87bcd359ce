#pragma once

#include "core/base/error.h"

namespace genscope {

/// Whether a checkpoint has one: in chat_template.jinja, chat_template.json or tokenizer_config.json.
/// Throws `InputError` if the last of these is damaged.
bool hasChatTemplate(const Path& model);

}  // namespace genscope
