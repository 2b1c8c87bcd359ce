#include "core/io/chat_template.h"

#include "core/base/mapped_file.h"
#include "core/io/adapter.h"
#include "core/io/config.h"

namespace genscope {

bool hasChatTemplate(const Path& model) {
    const Path folder = folderWith(model, "tokenizer_config.json");
    if (isPresent(folder / "chat_template.jinja") || isPresent(folder / "chat_template.json")) return true;
    const Path settings = folder / "tokenizer_config.json";
    return isPresent(settings) && Config::read(settings).has("chat_template");
}

}  // namespace genscope
