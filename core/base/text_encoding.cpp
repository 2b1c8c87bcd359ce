#include "core/base/text_encoding.h"

#include <algorithm>
#include <memory>
#include <span>

#include <unicode/ucnv.h>
#include <unicode/ucsdet.h>

namespace genscope {
namespace {

/// The form of Unicode that ICU finds, or else Latin-1. Its guesses among code pages are no use here: they go by the
/// letters of natural language, and take a table of numbers for UTF-16, or UTF-8 with an English comment for Latin-1.
const char* encodingOf(std::string_view bytes) {
    constexpr size_t kSampled = 256 << 10;
    constexpr int32_t kNoEvidence = 10;
    UErrorCode status = U_ZERO_ERROR;
    const std::unique_ptr<UCharsetDetector, decltype(&ucsdet_close)> detector(ucsdet_open(&status), ucsdet_close);
    const std::string_view start = bytes.substr(0, kSampled);
    ucsdet_setText(detector.get(), start.data(), static_cast<int32_t>(start.size()), &status);
    int32_t count = 0;
    const UCharsetMatch** matches = ucsdet_detectAll(detector.get(), &count, &status);
    for (const UCharsetMatch* match : std::span(matches, count)) {
        const char* name = ucsdet_getName(match, &status);
        if (std::string_view(name).starts_with("UTF") && ucsdet_getConfidence(match, &status) > kNoEvidence)
            return name;
    }
    return "ISO-8859-1";
}

}  // namespace

std::string toUtf8(std::string_view bytes, const char* encoding) {
    std::string text(bytes.size(), '\0');
    UErrorCode status = U_BUFFER_OVERFLOW_ERROR;
    // A call that lacks room says how much it needs.
    while (status == U_BUFFER_OVERFLOW_ERROR && !bytes.empty()) {
        status = U_ZERO_ERROR;
        text.resize(ucnv_convert("UTF-8", encoding, text.data(), static_cast<int32_t>(text.size()), bytes.data(),
                                 static_cast<int32_t>(bytes.size()), &status));
        if (status > U_ZERO_ERROR && status != U_BUFFER_OVERFLOW_ERROR) throw std::runtime_error(u_errorName(status));
    }
    return text;
}

std::string decodeText(std::string_view bytes, const Path& file) {
    constexpr size_t kMaxBytes = size_t{256} << 20;
    constexpr std::string_view kByteOrderMark = "\uFEFF";
    if (bytes.size() > kMaxBytes) throw InputError(file, "a text or JSON file of over 256 MiB is not read");
    std::string text = toUtf8(bytes, encodingOf(bytes));
    size_t marks = 0;
    while (std::string_view(text).substr(marks).starts_with(kByteOrderMark)) marks += kByteOrderMark.size();
    text.erase(0, marks);
    return text;
}

bool looksLikeText(std::string_view bytes) {
    constexpr size_t kSampled = 4096;
    const auto isBinary = [](unsigned char byte) { return byte < '\t'; };
    return std::ranges::none_of(decodeText(bytes.substr(0, kSampled), {}), isBinary);
}

}  // namespace genscope
