#pragma once

#include <functional>

#include "core/charts/moment.h"

namespace genscope {

/// What a colour means. It means the same in every view.
enum class Ink : std::uint8_t {
    Prompt,
    Embedding,
    Generated,
    Padding,
    Held,
    Unwritten,
    Visible,
    Hidden,
    Attention,
    Recurrent,
    Dense,
    Cache,
    Input,
    Transfer,
    Norm,
    Change,
    Wrong,
    Expected,  // an outline
    Request,   // in one of several tints
    Shared,
    Copied,
    Rounding,
    Error,
    Limit,
    NotANumber,
    Free,
};
inline constexpr size_t kInkCount = static_cast<size_t>(Ink::Free) + 1;

inline constexpr size_t kTintCount = 7;
inline std::uint8_t tintOf(int64_t request) {
    return static_cast<size_t>(request) % kTintCount;
}

struct InkMeaning {
    const char* name;
    const char* explanation;
};
InkMeaning meaningOf(Ink ink);
Ink inkOf(Origin origin);
Ink inkOf(const LayerInfo& layer);

/// How small a patch may be drawn. What is wrong must show at any zoom.
inline int leastPixelsOf(Ink ink) {
    return ink == Ink::Wrong || ink == Ink::NotANumber ? 3 : 1;
}

/// Whole cells; cell `i` is centred on `i`.
struct Patch {
    Range x;
    Range y;
    Ink ink = Ink::Held;
    bool faded = false;
    std::uint8_t tint = 0;

    bool operator==(const Patch&) const = default;
};

struct Axis {
    std::string label;
    Range all;
    Range shown;                           // until the user zooms
    std::map<int64_t, std::string> names;  // in place of numbers
    bool namesOnly = false;
    Range followed;          // the selected step's cells, or a finding's, which the view keeps in sight
    double leastPixels = 0;  // a cell needs so many to be read; `shown` gives up its first cells for that
    std::function<std::vector<std::string>(Range cells)> tokensIn;  // a word for each, to go with its number
    std::vector<int64_t> peaks;                                     // cells that get their token at any zoom
};

struct Series {
    Ink ink;
    std::vector<double> x;
    std::vector<double> y;
};

/// Text at a place in the chart.
struct Caption {
    double x;
    int64_t y;
    std::string text;
};

struct Arrow {
    double fromX, fromY, toX, toY;
};

/// The values at the two ends of a heat map's colours.
struct HeatScale {
    double least = 0;
    double most = 1;
    bool isLogarithmic = false;

    bool isSigned() const { return least < 0; }
    /// From 0 to 1.
    double shareOf(double value) const;
};

struct Heat {
    FloatArray values;  // [y, x], from the start of each axis; NaN is left blank
    std::string label;
    int decades = 0;  // the most that a logarithmic scale may span; 0 for a linear one
    /// For a part of a tensor that was pooled where it lies: the cells that the values are spread over, and the scale
    /// of the whole.
    Range columns, lines;
    std::optional<HeatScale> scale;
};

/// What is under the pointer, and what a click there selects.
struct Spot {
    std::string text;
    std::optional<int64_t> step, layer, head, slot, request;
};

/// All that a view draws. The y axis runs downwards, except in a chart of series.
struct Chart {
    std::string whyEmpty;
    std::string note;     // a line above the plot
    std::string problem;  // takes the note's place where a rule fired
    Axis x, y;
    std::vector<Patch> patches;
    /// For a chart with too many lines to make at once. Of each `stride` lines that are much alike, it makes one.
    std::function<std::vector<Patch>(Range lines, int64_t stride)> patchesIn;
    Range linesMade;
    int64_t strideMade = 1;
    Heat heat;
    std::vector<Series> series;
    std::vector<Caption> captions;
    std::vector<Arrow> arrows;
    std::vector<Patch> selected;
    std::function<std::string(int64_t x, int64_t y)> cellText;
    std::function<Spot(int64_t x, int64_t y)> spotAt;
    std::function<std::vector<Patch>(int64_t slot)> lightFor;

    /// Sees to it that `patches` is right for these lines, when they are drawn in so many pixels.
    void makeLines(Range lines, int64_t pixels);
    /// Those in use, in their order.
    std::vector<Ink> legend() const;
    /// The topmost patch's.
    std::optional<Ink> inkAt(int64_t column, int64_t line) const;
};

inline Range only(int64_t index) {
    return {index, index + 1};
}

/// The least that holds both. An empty one does not count.
inline Range hullOf(Range a, Range b) {
    if (a.size() <= 0 || b.size() <= 0) return a.size() > 0 ? a : b;
    return {std::min(a.begin, b.begin), std::max(a.end, b.end)};
}

/// At least `least` long, so that one cell does not fill a plot.
inline Range atLeast(Range range, int64_t least) {
    return {range.begin, std::max(range.end, range.begin + least)};
}

/// In a batch, has the chart say which row it shows.
void nameRow(Chart& chart, int64_t row, int64_t rows);
/// The same, or which request of an inference server.
void nameRow(Chart& chart, const Moment& moment);

/// "position-count: expected 1 position, got 14", for the first of these findings that can say so at this step.
std::string expectedBesideSeen(const std::vector<const Finding*>& findings, int64_t step);

// The four views. Each is a function of the moment alone.

/// Steps × slots: what each step found in the cache, and what it wrote.
Chart cacheChart(const Moment& moment);

/// Queries × keys, one for each kind of layer.
std::vector<Chart> maskCharts(const Moment& moment);

/// Queries × the positions of an encoder's output. The step must have cross-attention.
Chart crossChart(const Moment& moment);

enum class StateFigure : std::uint8_t { Norm, Change };
/// Layers × heads, and the selected head over the steps.
std::vector<Chart> stateCharts(const Moment& moment, StateFigure figure);

/// A lane for each device: weights, cache and inputs by layer, and the step's transfers.
Chart placementChart(const Moment& moment);

// An inference server's views, which show all of its requests.

/// Steps × the pool's blocks, and steps × its state slots, coloured by request.
std::vector<Chart> blockCharts(const Moment& shown);

/// Steps × requests.
Chart laneChart(const Moment& shown);

}  // namespace genscope
