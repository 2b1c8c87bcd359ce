#include "core/base/settings_file.h"

#include <nlohmann/json.hpp>

#include "core/base/mapped_file.h"
#include "core/base/text_encoding.h"

namespace genscope {

Json readSettingsFile(const Path& path) {
    constexpr size_t kMaxBytes = size_t{32} << 20;
    const MappedFile file(path);
    if (file.bytes().size() > kMaxBytes) throw InputError(path, "a config of over 32 MiB is not read");
    Json settings = parseJson(decodeText(file.bytes(), path), path);
    if (!settings.is_object()) throw InputError(path, "it does not hold a JSON object");
    return settings;
}

}  // namespace genscope
