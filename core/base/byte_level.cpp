#include "core/base/byte_level.h"

#include <array>
#include <unordered_map>

#include "core/base/strings.h"

namespace genscope::text {
namespace {

/// Visible Latin-1 characters stand for themselves; the other bytes take U+0100 onwards, in order.
const std::array<std::string, 256>& spellings() {
    static const auto table = [] {
        std::array<std::string, 256> spelled;
        unsigned spare = 0x100;
        for (unsigned byte = 0; byte < spelled.size(); ++byte) {
            const bool visible = (byte > 0x20 && byte < 0x7F) || (byte > 0xA0 && byte != 0xAD);
            const unsigned point = visible ? byte : spare++;
            if (point >= 0x80) spelled[byte] += static_cast<char>(0xC0 | point >> 6);
            spelled[byte] += static_cast<char>(point < 0x80 ? point : 0x80 | (point & 0x3F));
        }
        return spelled;
    }();
    return table;
}

}  // namespace

std::string spellBytes(std::string_view bytes) {
    std::string spelled;
    for (const char byte : bytes) spelled += spellings()[static_cast<unsigned char>(byte)];
    return spelled;
}

std::string unspellBytes(std::string_view token) {
    static const auto byteOf = [] {
        std::unordered_map<std::string_view, char> table;
        for (size_t byte = 0; byte < spellings().size(); ++byte) table[spellings()[byte]] = static_cast<char>(byte);
        return table;
    }();
    std::string bytes;
    for (std::string_view rest = token; !rest.empty();) {
        const auto found = byteOf.find(rest.substr(0, utf8Length(rest)));
        if (found == byteOf.end()) return std::string(token);
        bytes += found->second;
        rest.remove_prefix(found->first.size());
    }
    return bytes;
}

}  // namespace genscope::text
