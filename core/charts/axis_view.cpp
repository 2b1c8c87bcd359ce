#include "core/charts/axis_view.h"

#include <algorithm>
#include <cmath>

namespace genscope {
namespace {

Span spanOf(Range cells) {
    return {static_cast<double>(cells.begin), static_cast<double>(atLeast(cells, 1).end)};
}

Span keptWithin(Span span, Span all) {
    const double size = std::clamp(span.size(), 1.0, all.size());
    const double begin = std::clamp(span.begin, all.begin, all.end - size);
    return {begin, begin + size};
}

}  // namespace

Range Span::cells() const {
    constexpr double kRounding = 1e-6;
    return {static_cast<int64_t>(std::floor(begin + kRounding)), static_cast<int64_t>(std::ceil(end - kRounding))};
}

Range firstView(const Axis& axis, double pixels) {
    const Range shown = atLeast(axis.shown.size() > 0 ? axis.shown : axis.all, 1);
    if (axis.leastPixels <= 0) return shown;
    constexpr int64_t kMargin = 1;
    const bool follows = axis.followed.size() > 0;
    const auto fit = static_cast<int64_t>(pixels / axis.leastPixels);
    // If they are too many to be read anyway, they get as many again around them.
    const int64_t needed = axis.followed.size() + (2 * kMargin);
    const int64_t size = std::min(needed <= fit ? fit : 2 * needed, shown.size());
    const int64_t last = shown.end - size;
    const int64_t begin = follows ? std::clamp(axis.followed.begin - kMargin, shown.begin, last) : last;
    return {begin, begin + size};
}

void AxisView::carryOver(const Axis& before, const Axis& now) {
    if (before.label != now.label) reset();
    const bool moves = before.followed != now.followed && before.followed.size() > 0 && now.followed.size() > 0;
    if (mode_ != Mode::Part || !moves) return;
    const Span old = keptWithin(part_, spanOf(before.all));
    if (!old.cells().contains(before.followed.end - 1)) return;
    const auto end = static_cast<double>(now.followed.end);
    const double begin = std::max(std::min(old.begin, end - 1), end - part_.size());
    part_ = {begin, begin + part_.size()};
}

Span AxisView::span(const Axis& axis, double pixels) const {
    if (mode_ == Mode::Part) return keptWithin(part_, spanOf(axis.all));
    return spanOf(mode_ == Mode::All ? axis.all : firstView(axis, pixels));
}

void AxisView::choose(const Axis& axis, Span span) {
    part_ = keptWithin(span, spanOf(axis.all));
    mode_ = part_ == spanOf(axis.all) ? Mode::All : Mode::Part;
}

Span zoomed(Span span, double factor, double about) {
    factor = std::max(factor, 1 / span.size());
    return {about + ((span.begin - about) * factor), about + ((span.end - about) * factor)};
}

}  // namespace genscope
