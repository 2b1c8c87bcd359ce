#include "core/charts/ticks.h"

#include <algorithm>
#include <cmath>

namespace genscope {
namespace {

/// Further apart than this, a tick's token says nothing of the cells around it.
constexpr int64_t kWidestStrideWithTokens = 10;
constexpr size_t kMostLetters = 14;

/// 1, 2, 5, 10, 20 and so on.
int64_t roundStride(double least) {
    int64_t stride = 1;
    for (int turn = 0; static_cast<double>(stride) < least; ++turn)
        stride = turn % 3 == 1 ? stride / 2 * 5 : stride * 2;
    return stride;
}

/// Without its last letters, and never a part of one.
std::string cutToFit(std::string text, double room, const Ruler& ruler) {
    if (!text.empty() && text.find_first_not_of(' ') == std::string::npos) return "␣";
    text.erase(0, text.find_first_not_of(' '));
    std::vector<size_t> starts;
    for (size_t at = 0; at < text.size(); ++at) {
        if ((text[at] & 0xC0) != 0x80) starts.push_back(at);
    }
    if (starts.size() <= kMostLetters && ruler.roomFor(text) <= room) return text;
    for (size_t letters = std::min(starts.size(), kMostLetters); letters > 1; --letters) {
        if (std::string cut = text.substr(0, starts[letters - 1]) + "…"; ruler.roomFor(cut) <= room) return cut;
    }
    return "";
}

/// Labels, each with the pixels that it takes.
class Row {
public:
    explicit Row(double pixelsPerCell) : pixelsPerCell_(pixelsPerCell) {}

    /// The most that a label at that cell can take.
    double roomAt(int64_t cell) const {
        const auto beside = [&](const auto& other) {
            return (2 * pixelsPerCell_ * static_cast<double>(std::abs(other.first - cell))) - other.second;
        };
        const auto next = taken_.lower_bound(cell);
        return std::min(next == taken_.end() ? HUGE_VAL : beside(*next),
                        next == taken_.begin() ? HUGE_VAL : beside(*std::prev(next)));
    }

    bool take(int64_t cell, double room) { return room <= roomAt(cell) + 1e-6 && taken_.emplace(cell, room).second; }

private:
    double pixelsPerCell_;
    std::map<int64_t, double> taken_;
};

}  // namespace

std::vector<Tick> ticksOf(const Axis& axis, const Ruler& ruler) {
    const Range cells{std::max(ruler.cells.begin, axis.all.begin), std::min(ruler.cells.end, axis.all.end)};
    if (cells.size() <= 0 || !(ruler.pixelsPerCell > 0)) return {};
    const int64_t stride = roundStride(ruler.roomFor(std::to_string(cells.end - 1) + " ") / ruler.pixelsPerCell);
    const bool isClose = axis.tokensIn && stride <= kWidestStrideWithTokens;
    const std::vector<std::string> tokens = isClose ? axis.tokensIn(cells) : std::vector<std::string>();

    std::map<int64_t, Tick> ticks;
    Row row(ruler.pixelsPerCell);
    for (const auto& [cell, name] : axis.names) {
        if (cells.contains(cell) && row.take(cell, ruler.roomFor(name + " "))) ticks[cell] = {cell, name};
    }
    for (const int64_t cell : axis.peaks) {
        if (!cells.contains(cell) || !axis.tokensIn || stride == 1) continue;
        const Tick tick{cell, std::to_string(cell), cutToFit(axis.tokensIn(only(cell))[0], HUGE_VAL, ruler)};
        if (row.take(cell, std::max(ruler.roomFor(tick.label + "  "), ruler.roomFor(tick.token)))) ticks[cell] = tick;
    }
    const double pitch = static_cast<double>(stride) * ruler.pixelsPerCell;
    for (int64_t cell = cells.begin / stride * stride; cell < cells.end && !axis.namesOnly; cell += stride) {
        if (!cells.contains(cell)) continue;
        const Tick tick{cell, std::to_string(cell),
                        isClose ? cutToFit(tokens[cell - cells.begin], std::min(pitch, row.roomAt(cell)), ruler) : ""};
        if (row.take(cell, std::max(ruler.roomFor(tick.label), ruler.roomFor(tick.token)))) ticks[cell] = tick;
    }
    std::vector<Tick> ordered;
    ordered.reserve(ticks.size());
    for (auto& entry : ticks) ordered.push_back(std::move(entry.second));
    return ordered;
}

}  // namespace genscope
