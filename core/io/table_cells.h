#pragma once

#include <cstdint>
#include <string_view>
#include <vector>

/// The lines and cells of a text table.
namespace genscope::table {

inline constexpr size_t kMaxColumns = 1'000'000;

struct Cell {
    /// `Garbled` starts as a number does, and is none.
    enum class Kind : std::uint8_t { Empty, Word, Garbled, Integer, Float };

    std::string_view text;
    Kind kind = Kind::Empty;
    char decimalMark = 0;
    float value = 0;  // NaN unless it is a number

    bool isNumber() const { return kind >= Kind::Integer; }
};
using Cells = std::vector<Cell>;

/// Takes the first line off `text`. It may end in LF, CRLF or CR.
std::string_view takeLine(std::string_view& text);

/// A space stands for any run of blanks. A comment after the cells is left out. Stops one cell past `kMaxColumns`.
void splitLine(std::string_view line, char separator, Cells& cells);

/// The separator under which this line reads best as numbers.
char separatorOf(std::string_view line);

}  // namespace genscope::table
