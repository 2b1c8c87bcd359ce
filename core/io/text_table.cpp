#include "core/io/text_table.h"

#include <algorithm>

#include <fmt/format.h>

#include "core/base/log.h"
#include "core/base/strings.h"
#include "core/io/table_cells.h"

namespace genscope {
namespace {

using table::Cell;
using table::Cells;

constexpr const char* kOnlyText =
    "it is not .npy, .npz, .safetensors or .pt. As text (UTF-8, or UTF-16 with a byte order mark), ";

int64_t countKind(const Cells& cells, Cell::Kind kind) {
    return std::ranges::count(cells, kind, &Cell::kind);
}

bool startsAsComment(std::string_view line) {
    line.remove_prefix(std::min(line.size(), line.find_first_not_of(" \t")));
    return line.starts_with('#') || line.starts_with('%') || line.starts_with("//");
}

/// Of the first lines, the one with the most digits: a row of numbers, or a header that is laid out as they are.
std::string_view sampleLine(std::string_view text) {
    constexpr int kLines = 64;
    std::string_view best;
    int64_t mostDigits = 0;
    for (int seen = 0; seen < kLines && !text.empty();) {
        const std::string_view line = table::takeLine(text);
        const auto digits = std::ranges::count_if(line, [](char letter) { return letter >= '0' && letter <= '9'; });
        if (digits == 0 || startsAsComment(line)) continue;
        ++seen;
        if (digits < mostDigits) continue;
        best = line;
        mostDigits = digits;
    }
    return best;
}

/// Whether the cells are pandas' 0, 1, 2 and so on, after any names of index columns.
bool numbersTheColumns(const Cells& cells) {
    const auto first = std::ranges::find_if(cells, &Cell::isNumber);
    auto next = first;
    while (next != cells.end() && next->value - first->value == static_cast<float>(next - first)) ++next;
    return next - first > 1 && (first->value == 0 || first->value == 1) &&
           std::none_of(next, cells.end(), std::mem_fn(&Cell::isNumber));
}

struct Column {
    int64_t empties = 0;
    int64_t integers = 0;
    int64_t floats = 0;
    int64_t strayLine = 0;  // of the first cell that holds something other than a number
    std::string_view stray;
};

class TableReader {
public:
    TableReader(const Path& file, int64_t width) : file_(file), width_(width) {}

    StoredTensor read(std::string_view text) && {
        const std::string_view sample = sampleLine(text);
        const char separator = table::separatorOf(sample);
        Cells cells;
        table::splitLine(sample, separator, cells);
        sampleCells_ = std::ssize(cells) - countKind(cells, Cell::Kind::Empty);
        sampleHasFloats_ = countKind(cells, Cell::Kind::Float) > 0;
        hasLabels_ = !cells.empty() && cells[0].kind == Cell::Kind::Word;
        while (!text.empty()) {
            const std::string_view line = table::takeLine(text);
            ++line_;
            table::splitLine(line, separator, cells);
            if (cells.size() > table::kMaxColumns) fail(line_, "has over a million columns");
            if (!isComment(line, cells) && !isBlank(cells) && !isHeading(cells)) addRow(cells);
        }
        if (rows_ == 0) throw InputError(file_, fmt::format("{}it holds no rows of floats", kOnlyText));
        return finish();
    }

private:
    [[noreturn]] void fail(int64_t line, const std::string& problem) const {
        // Any file of an unknown format ends here, so one without floats may not be meant as a table.
        throw InputError(file_, fmt::format("{}line {} {}", sampleHasFloats_ ? "" : kOnlyText, line, problem));
    }

    void warn(const char* doubt) const { log::warn(fmt::format("{}: line {} {}", file_.string(), line_, doubt)); }

    /// Where rows are labelled with tokens, "##ing" is one. So is a spreadsheet's #N/A.
    bool isComment(std::string_view line, const Cells& cells) const {
        if (!startsAsComment(line) || cells[0].isNumber()) return false;
        return !hasLabels_ || std::ssize(cells) != sampleCells_ || cells.back().kind != Cell::Kind::Float;
    }

    bool isBlank(const Cells& cells) {
        if (countKind(cells, Cell::Kind::Empty) < std::ssize(cells)) return false;
        if (isFromPandas_ && !hasCorner_ && std::ssize(cells) == width_) {
            warn("has only separators and is skipped. If it is a row of NaN, save it with na_rep='nan'");
            isFromPandas_ = false;
        }
        return true;
    }

    bool isHeading(const Cells& cells) {
        const int64_t words = countKind(cells, Cell::Kind::Word);
        const int64_t filled = std::ssize(cells) - countKind(cells, Cell::Kind::Empty);
        bool isNumbered = numbersTheColumns(cells);
        // Written as floats, it may as well be np.arange.
        if (isNumbered && cells[0].kind == Cell::Kind::Float) {
            if (rows_ == 0) warn("counts up like a header, but its values are floats, so it is read as a row");
            isNumbered = false;
        }
        // With one column, pandas' header is ",0".
        isNumbered = isNumbered || (rows_ == 0 && cells.size() == 2 && filled == 1 && cells[1].text == "0");
        if (isNumbered || (rows_ == 0 && 2 * words > filled)) {
            isFromPandas_ = isNumbered;
            hasCorner_ = cells[0].kind == Cell::Kind::Empty;
            return true;
        }
        const bool isTitle = 2 * filled < sampleCells_ && countKind(cells, Cell::Kind::Float) == 0 &&
                             words + countKind(cells, Cell::Kind::Garbled) > 0;
        return rows_ == 0 && isTitle;
    }

    void addRow(const Cells& cells) {
        if (rows_++ == 0) {
            columns_.resize(cells.size());
            firstLine_ = line_;
        }
        // A separator may end some lines and not others.
        auto filled = std::ssize(cells);
        while (cells[filled - 1].kind == Cell::Kind::Empty) --filled;
        if (rows_ == 1 && filled + 1 == std::ssize(cells) && filled == width_ && !hasCorner_) columns_.pop_back();
        if (cells.size() < columns_.size() || filled > std::ssize(columns_)) {
            fail(line_, fmt::format("has {}, but line {} has {}", countOf(std::ssize(cells), "value"), firstLine_,
                                    columns_.size()));
        }
        if (std::ssize(values_) + std::ssize(columns_) > kMaxEmbeddingValues)
            fail(line_, fmt::format("takes the table over {} values", kMaxEmbeddingValues));
        for (size_t index = 0; index < columns_.size(); ++index) addCell(cells[index], columns_[index]);
    }

    void addCell(const Cell& cell, Column& column) {
        values_.push_back(cell.value);
        column.empties += cell.kind == Cell::Kind::Empty ? 1 : 0;
        column.integers += cell.kind == Cell::Kind::Integer ? 1 : 0;
        column.floats += cell.kind == Cell::Kind::Float ? 1 : 0;
        if (!cell.isNumber() && cell.kind != Cell::Kind::Empty && column.strayLine == 0) {
            column.strayLine = line_;
            column.stray = cell.text;
        }
        if (cell.decimalMark == 0) return;
        if (decimalMark_ != 0 && cell.decimalMark != decimalMark_) {
            fail(line_, fmt::format("has \"{}\", but the numbers before it have '{}' as their decimal mark; write "
                                    "them all one way, with no thousands separator",
                                    cell.text.substr(0, kMaxShown), decimalMark_));
        }
        decimalMark_ = cell.decimalMark;
    }

    bool countsRows(int64_t column) const {
        for (int64_t row = 0; row < rows_; ++row) {
            if (values_[row * std::ssize(columns_) + column] != values_[column] + static_cast<float>(row)) return false;
        }
        return columns_[column].integers == rows_ && rows_ > 2;
    }

    /// Leaves out index and label columns, and the empty ones that a spreadsheet pads with.
    Range numberColumns() const {
        const auto holdsLabels = [&](int64_t index) {
            const Column& column = columns_[index];
            return column.empties == rows_ || (column.strayLine != 0 && 2 * column.floats < rows_);
        };
        Range kept{hasCorner_ && columns_.size() > 1 ? 1 : 0, std::ssize(columns_)};
        while (kept.size() > 1 && kept.size() != width_ && holdsLabels(kept.end - 1)) --kept.end;
        const bool hasFloats = std::ranges::any_of(columns_, [](const Column& column) { return column.floats > 0; });
        const auto isIndex = [&](int64_t index) {
            constexpr int64_t kMaxIndexColumns = 4;
            const bool isSpare = kept.size() > width_ && kept.size() <= width_ + kMaxIndexColumns;
            return hasFloats && columns_[index].integers == rows_ && (isSpare || countsRows(index));
        };
        while (kept.size() > 1 && ((kept.size() != width_ && holdsLabels(kept.begin)) || isIndex(kept.begin)))
            ++kept.begin;
        return kept;
    }

    StoredTensor finish() {
        const Range kept = numberColumns();
        bool allIntegers = true;
        for (int64_t index = kept.begin; index < kept.end; ++index) {
            const Column& column = columns_[index];
            if (column.strayLine != 0) {
                fail(column.strayLine, fmt::format("has \"{}\" in column {}, which is not a number",
                                                   column.stray.substr(0, kMaxShown), index + 1));
            }
            allIntegers = allIntegers && column.floats == 0;
        }
        // A vector is written as one column, and pandas heads it with a 0.
        const bool isVector = kept.size() == 1;
        const int64_t skipped =
            isVector && rows_ == width_ + 1 && columns_[kept.begin].integers > 0 && values_[kept.begin] == 0 ? 1 : 0;
        StoredTensor tensor = parsedTensor(file_, std::move(values_), allIntegers);
        tensor.shape = isVector ? Shape{rows_ - skipped} : Shape{rows_, kept.size()};
        tensor.strides = isVector ? Shape{std::ssize(columns_)} : Shape{std::ssize(columns_), 1};
        tensor.offset = skipped * std::ssize(columns_) + kept.begin;
        return tensor;
    }

    static constexpr size_t kMaxShown = 40;

    const Path& file_;
    int64_t width_;
    int64_t sampleCells_ = 0;
    bool sampleHasFloats_ = false;
    bool hasLabels_ = false;
    bool isFromPandas_ = false;
    bool hasCorner_ = false;  // the header leaves the first column unnamed
    char decimalMark_ = 0;
    int64_t line_ = 0;
    int64_t firstLine_ = 0;
    int64_t rows_ = 0;
    std::vector<Column> columns_;
    std::vector<float> values_;  // [rows, columns]
};

}  // namespace

StoredTensor readTextTable(const Path& file, std::string_view text, int64_t width) {
    return TableReader(file, width).read(text);
}

}  // namespace genscope
