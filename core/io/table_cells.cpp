#include "core/io/table_cells.h"

#include <algorithm>
#include <array>
#include <charconv>
#include <cmath>
#include <string>

namespace genscope::table {
namespace {

using Kind = Cell::Kind;

constexpr std::string_view kMinusSign = "\u2212";

bool isBlank(char letter) {
    return letter == ' ' || letter == '\t';
}

bool isDigit(char letter) {
    return letter >= '0' && letter <= '9';
}

std::string_view trimmed(std::string_view text) {
    // DOS ends a file with Ctrl-Z.
    constexpr std::array<std::string_view, 4> kPadding{" ", "\t", "\u00A0", "\x1A"};
    if (!text.empty() && isDigit(text.back()) && (isDigit(text[0]) || text[0] == '-')) return text;
    for (size_t before = 0; before != text.size();) {
        before = text.size();
        for (const std::string_view padding : kPadding) {
            if (text.starts_with(padding)) text.remove_prefix(padding.size());
            if (text.ends_with(padding)) text.remove_suffix(padding.size());
        }
    }
    return text;
}

/// R's NA, or a spreadsheet's error: #N/A, #DIV/0!, #NAME? and the like.
bool isMissingValue(std::string_view text) {
    if (text[0] != '#') return text == "NA";
    const bool isShouted = text.find_first_not_of("ABCDEFGHIJKLMNOPQRSTUVWXYZ/0", 1) == text.size() - 1;
    return text == "#N/A" || text == "#NV" ||
           (text.size() > 4 && isShouted && (text.back() == '!' || text.back() == '?'));
}

Cell readCell(std::string_view text) {
    text = trimmed(text);
    if (text.size() >= 2 && (text[0] == '"' || text[0] == '\'') && text.back() == text[0]) {
        text = trimmed(text.substr(1, text.size() - 2));
    }
    Cell cell{.text = text, .value = NAN};
    if (text.empty()) return cell;
    if (isMissingValue(text)) return {text, Kind::Float, 0, NAN};

    const bool isNegative = text[0] == '-' || text.starts_with(kMinusSign);
    text.remove_prefix(text.starts_with(kMinusSign) ? kMinusSign.size() : isNegative || text[0] == '+' ? 1 : 0);
    cell.kind =
        std::ranges::any_of(text.substr(0, text.starts_with('.') ? 2 : 1), isDigit) ? Kind::Garbled : Kind::Word;
    std::string respelled;
    if (const size_t comma = text.find(','); comma != std::string_view::npos) {
        respelled = text;
        respelled[comma] = '.';
        text = respelled;
    }
    double magnitude = 0;
    const auto [end, error] = std::from_chars(text.data(), text.data() + text.size(), magnitude);
    if (error == std::errc::invalid_argument || end != text.data() + text.size() || text[0] == '-') return cell;
    if (error != std::errc()) return {cell.text, Kind::Garbled, 0, NAN};
    cell.kind = std::ranges::all_of(text, isDigit) ? Kind::Integer : Kind::Float;
    cell.decimalMark = !respelled.empty() ? ',' : text.find('.') != std::string_view::npos ? '.' : '\0';
    cell.value = static_cast<float>(isNegative ? -magnitude : magnitude);
    return cell;
}

/// Where the quoted cell that starts at `at` closes; `at` if it is not one.
size_t skipQuoted(std::string_view line, size_t at) {
    if (at == line.size() || line[at] != '"') return at;
    for (size_t quote = line.find('"', at + 1); quote != std::string_view::npos; quote = line.find('"', quote + 2)) {
        if (line.substr(quote + 1, 1) != "\"") return quote;
    }
    return at;
}

}  // namespace

std::string_view takeLine(std::string_view& text) {
    const auto end = std::ranges::find_if(text, [](char letter) { return letter == '\n' || letter == '\r'; });
    const std::string_view line(text.begin(), end);
    text.remove_prefix(line.size());
    // Python's csv module writes CR CR LF on Windows, unless it is told not to.
    text.remove_prefix(text.starts_with("\r\r\n") ? 3 : text.starts_with("\r\n") ? 2 : text.empty() ? 0 : 1);
    return line;
}

void splitLine(std::string_view line, char separator, Cells& cells) {
    cells.clear();
    const auto separates = [separator](char letter) {
        return separator == ' ' ? isBlank(letter) : letter == separator;
    };
    for (size_t at = 0; at <= line.size() && cells.size() <= kMaxColumns; ++at) {
        while (at < line.size() && (line[at] == ' ' || (separator == ' ' && line[at] == '\t'))) ++at;
        if (separator == ' ' && at == line.size()) return;
        const size_t begin = at;
        for (at = skipQuoted(line, at); at < line.size() && !separates(line[at]); ++at) {
            const bool startsComment = line[at] == '#' && !cells.empty() && line[at - 1] == ' ';
            if (!startsComment) continue;
            if (at > begin) cells.push_back(readCell(line.substr(begin, at - begin)));
            return;
        }
        cells.push_back(readCell(line.substr(begin, at - begin)));
    }
}

char separatorOf(std::string_view line) {
    constexpr size_t kSampled = 4096;
    char best = ' ';
    double bestShare = 0;
    Cells cells;
    for (const char separator : {'\t', ';', ',', '|', ' '}) {
        splitLine(line.substr(0, kSampled), separator, cells);
        const auto filled = std::ssize(cells) - std::ranges::count(cells, Kind::Empty, &Cell::kind);
        const auto numbers = std::ranges::count_if(cells, &Cell::isNumber);
        const double share = filled == 0 ? 0 : static_cast<double>(numbers) / static_cast<double>(filled);
        if (share > bestShare) {
            best = separator;
            bestShare = share;
        }
    }
    return best;
}

}  // namespace genscope::table
