#include "core/base/text_encoding.h"

#include <algorithm>
#include <cstdint>

#include <fmt/format.h>
#include <iconv.h>

namespace genscope {
namespace {

using namespace std::string_view_literals;

constexpr size_t kMaxBytes = size_t{256} << 20;
constexpr std::string_view kByteOrderMark = "\xEF\xBB\xBF";

bool isPlain(char byte) {
    return (byte >= ' ' && byte <= '~') || byte == '\t' || byte == '\r' || byte == '\n';
}

/// Null for UTF-8 and code pages.
const char* wideEncodingOf(std::string_view bytes) {
    if (bytes.starts_with("\xFF\xFE\0\0"sv)) return "UTF-32LE";
    if (bytes.starts_with("\0\0\xFE\xFF"sv)) return "UTF-32BE";
    if (bytes.starts_with("\xFF\xFE")) return "UTF-16LE";
    if (bytes.starts_with("\xFE\xFF")) return "UTF-16BE";
    // Without a mark, two ASCII characters give it away.
    if (bytes.size() < 4) return nullptr;
    if (isPlain(bytes[0]) && bytes[1] == 0 && isPlain(bytes[2]) && bytes[3] == 0) return "UTF-16LE";
    if (bytes[0] == 0 && isPlain(bytes[1]) && bytes[2] == 0 && isPlain(bytes[3])) return "UTF-16BE";
    return nullptr;
}

std::string toUtf8(std::string_view bytes, const char* encoding, const Path& file) {
    std::string text(bytes.size() / 2 * 3, '\0');
    iconv_t converter = ::iconv_open("UTF-8", encoding);
    if (reinterpret_cast<std::intptr_t>(converter) == -1) {
        throw InputError(file, fmt::format("this system cannot decode {}; save the file as UTF-8", encoding));
    }
    char* from = const_cast<char*>(bytes.data());
    char* to = text.data();
    size_t unread = bytes.size();
    size_t room = text.size();
    ::iconv(converter, &from, &unread, &to, &room);
    ::iconv_close(converter);
    if (unread > 0) {
        throw InputError(
            file, fmt::format("its {} text is damaged or cut short at byte {}", encoding, bytes.size() - unread));
    }
    text.resize(text.size() - room);
    return text;
}

}  // namespace

bool looksLikeText(std::string_view bytes) {
    constexpr size_t kSampled = 4096;
    const auto isBinary = [](unsigned char byte) { return byte < '\t'; };
    return wideEncodingOf(bytes) != nullptr || std::ranges::none_of(bytes.substr(0, kSampled), isBinary);
}

std::string_view decodeText(std::string_view bytes, std::string& storage, const Path& file) {
    if (bytes.size() > kMaxBytes) throw InputError(file, "a text or JSON file of over 256 MiB is not read");
    if (const char* encoding = wideEncodingOf(bytes)) {
        storage = toUtf8(bytes, encoding, file);
        bytes = storage;
    }
    while (bytes.starts_with(kByteOrderMark)) bytes.remove_prefix(kByteOrderMark.size());
    return bytes;
}

}  // namespace genscope
