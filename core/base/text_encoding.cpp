#include "core/base/text_encoding.h"

#include <rapidjson/encodedstream.h>
#include <rapidjson/memorystream.h>
#include <rapidjson/stringbuffer.h>

namespace genscope {

std::string decodeText(std::string_view bytes, const Path& file) {
    constexpr size_t kMaxBytes = size_t{256} << 20;
    if (bytes.size() > kMaxBytes) throw InputError(file, "a text or JSON file of over 256 MiB is not read");
    if (bytes.empty()) return {};
    rapidjson::MemoryStream stream(bytes.data(), bytes.size());
    // It reads one unit ahead, and gives 0 at the end.
    rapidjson::AutoUTFInputStream<unsigned, rapidjson::MemoryStream> units(stream);
    if (units.GetType() == rapidjson::kUTF8) return std::string(bytes.substr(units.Tell() - 1));
    constexpr const char* kBroken = "it starts as UTF-16 or UTF-32 does, but is cut short or is not valid text";
    if (bytes.size() % 2 != 0) throw InputError(file, kBroken);
    rapidjson::StringBuffer text;
    while (units.Peek() != 0 || units.Tell() < bytes.size()) {
        if (!rapidjson::Transcoder<rapidjson::AutoUTF<unsigned>, rapidjson::UTF8<>>::Transcode(units, text))
            throw InputError(file, kBroken);
    }
    return {text.GetString(), text.GetSize()};
}

}  // namespace genscope
