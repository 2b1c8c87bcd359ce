#include "core/base/home.h"

#include <cctype>
#include <cstdlib>

#include "core/base/error.h"

namespace genscope {
namespace {

/// Without a slash at its end, so it is empty for the root.
std::string homeFolder() {
    const char* given = std::getenv("HOME");
    const std::string home = given != nullptr && *given == '/' ? given : "";
    return home.substr(0, home.find_last_not_of('/') + 1);
}

bool isOfName(std::string_view text, size_t at) {
    return at < text.size() &&
           (std::isalnum(static_cast<unsigned char>(text[at])) != 0 || text[at] == '_' || text[at] == '-');
}

}  // namespace

std::string withHomeShortened(std::string_view text, std::string_view mark) {
    std::string shortened(text);
    const std::string given = homeFolder();
    if (given.empty() || text.find('/') == std::string_view::npos) return shortened;
    std::error_code ignored;
    static const std::string kReal = std::filesystem::weakly_canonical(given, ignored);
    for (const std::string& home : {given, kReal}) {
        for (size_t at = 0; home.size() > 1 && (at = shortened.find(home, at)) != std::string::npos; ++at) {
            const size_t end = at + home.size();
            const bool goesOn = isOfName(shortened, end) || (shortened[end] == '.' && isOfName(shortened, end + 1));
            const bool followsFlag = at >= 2 && shortened[at - 2] == '-';  // as in -o/home/name
            if ((followsFlag || !isOfName(shortened, at - 1)) && !goesOn) shortened.replace(at, home.size(), mark);
        }
    }
    return shortened;
}

std::string withHomeExpanded(std::string_view path) {
    return path == "~" || path.starts_with("~/") ? homeFolder().append(path.substr(1)) : std::string(path);
}

}  // namespace genscope
