#include "ui/widgets/timeline.h"

#include <QMouseEvent>
#include <QPainter>
#include <QToolTip>
#include <numeric>

#include "ui/widgets/share_bars.h"
#include "ui/widgets/text.h"
#include "ui/widgets/theme.h"

namespace genscope::ui {
namespace {

constexpr int kMargin = 10;
constexpr int kHeightOfSteps = 26;

struct Track {
    const char* name;
    Ink ink;
    float (*valueAt)(const RunIndex& run, int64_t step, int64_t row);
    QString (*spell)(float value);
    bool isShare = false;  // it runs from 0 to 1, and of several steps the least shows
};

const std::array<Track, 4> kTracks{{
    {"probability", Ink::Generated,
     [](const RunIndex& run, int64_t step, int64_t row) { return run.predictionAt(step, row).probability; },
     [](float share) { return share == 0 ? QObject::tr("not among the likeliest") : percentOf(share); }, true},
    {"entropy", Ink::Recurrent,
     [](const RunIndex& run, int64_t step, int64_t row) { return run.predictionAt(step, row).entropy; },
     [](float bits) { return QObject::tr("at least %1 bits").arg(bits, 0, 'f', 2); }},
    {"time", Ink::Padding, [](const RunIndex& run, int64_t step, int64_t) { return run.figuresAt(step).seconds; },
     [](float seconds) { return QObject::tr("%1 ms").arg(1e3 * seconds, 0, 'f', 1); }},
    {"cache size", Ink::Visible,
     [](const RunIndex& run, int64_t step, int64_t) { return run.figuresAt(step).cacheBytes; },
     [](float bytes) { return shown(formatBytes(static_cast<int64_t>(bytes))); }},
}};

}  // namespace

Timeline::Timeline() {
    setOrientation(Qt::Horizontal);
    setFocusPolicy(Qt::StrongFocus);
    setRange(-1, -1);
    setAccessibleName(tr("Timeline"));
}

int Timeline::left() const {
    return fontMetrics().horizontalAdvance(kTracks[0].name) + kMargin;
}

int64_t Timeline::stepAt(double x) const {
    return std::clamp<int64_t>(std::lround((x - left()) / spacing()) + minimum(), minimum(), maximum());
}

QString Timeline::describe(int64_t step) const {
    if (step <= minimum())
        return tr("Click or drag to go to a step. ✖ marks a failed step, ▼ where a rule first fired, and ⚑ a note.");
    QStringList lines{tr("Step %1").arg(step)};
    for (const Track& track : kTracks) {
        const float value = track.valueAt(*moment_.runIndex, step, moment_.row);
        if (!std::isnan(value)) lines << QString("%1: %2").arg(track.name, track.spell(value));
    }
    for (const Finding& finding : moment_.all().verdict->findings) {
        if (covers(finding, step)) lines << tr("finding: %1").arg(shown(finding.rule));
    }
    if (const auto note = moment_.all().notes->find(step); note != moment_.all().notes->end())
        lines << "⚑ " + shownLines(note->second);
    return lines.join('\n');
}

bool Timeline::event(QEvent* event) {
    const auto* help = event->type() == QEvent::ToolTip ? dynamic_cast<QHelpEvent*>(event) : nullptr;
    if (help != nullptr) QToolTip::showText(help->globalPos(), toolTipOf(describe(stepAt(help->pos().x()))), this);
    return help != nullptr || QAbstractSlider::event(event);
}

double Timeline::spacing() const {
    constexpr double kWidest = 22;
    return std::min(kWidest, std::max<double>(width() - left() - kMargin, 1) / std::max(maximum() - minimum(), 1));
}

int Timeline::xOf(int64_t step) const {
    return left() + static_cast<int>(std::lround(static_cast<double>(step - minimum()) * spacing()));
}

void Timeline::present(const Moment& narrowed) {
    const Moment& moment = narrowed.all();
    const Range steps = moment.trace ? moment.trace->steps().numbers() : Range();
    const bool isSameTrace = moment.trace == moment_.all().trace;
    if (!isSameTrace) notable_.clear();
    for (int64_t step = isSameTrace ? maximum() + 1 : steps.begin; step < steps.end; ++step) {
        const StepOutline& outline = moment.trace->steps()[step];
        if (outline.failed || outline.listed() > 1) notable_.push_back(step);
    }
    moment_ = narrowed;
    const QSignalBlocker quiet(this);
    setRange(static_cast<int>(steps.begin) - 1, static_cast<int>(steps.end) - 1);
    if (moment.record || !isSliderDown()) setValue(static_cast<int>(moment.step()));
    update();
}

void Timeline::mouseMoveEvent(QMouseEvent* event) {
    setValue(static_cast<int>(stepAt(event->position().x())));
}

/// Among too many steps for a dot each, only the notable ones keep theirs.
std::vector<int64_t> Timeline::stepsToMark(bool isCrowded) const {
    if (isCrowded) return notable_;
    std::vector<int64_t> all(maximum() - minimum());
    std::iota(all.begin(), all.end(), minimum() + 1);
    return all;
}

void Timeline::poolTracks() {
    const std::tuple key(moment_.runIndex, moment_.row, width(), maximum());
    if (std::exchange(pooledFor_, key) == key) return;
    tracks_.clear();
    for (const Track& track : kTracks) {
        Pooled& pooled = tracks_.emplace_back(Pooled{std::vector<float>(width() + 1, NAN), track.isShare ? 1.0F : 0});
        const double first = left();
        const double apart = spacing();
        for (int64_t step = minimum() + 1; step <= maximum(); ++step) {
            const float value = track.valueAt(*moment_.runIndex, step, moment_.row);
            float& kept = pooled.values[std::min<size_t>(
                std::lround(first + (static_cast<double>(step - minimum()) * apart)), width())];
            kept = track.isShare ? std::fmin(kept, value) : std::fmax(kept, value);
            pooled.most = std::fmax(pooled.most, value);
        }
    }
}

void Timeline::drawTracks(QPainter& painter) {
    constexpr int kLowest = 12;
    poolTracks();
    const auto hasValues = [](const Pooled& track) {
        return !std::ranges::all_of(track.values, [](float value) { return std::isnan(value); });
    };
    const int room = height() - kHeightOfSteps;
    const int count = std::min(static_cast<int>(std::ranges::count_if(tracks_, hasValues)), room / kLowest);
    const int across = std::max(static_cast<int>(0.7 * spacing()), 1);
    int drawn = 0;
    for (size_t index = 0; index < tracks_.size() && drawn < count; ++index) {
        const Pooled& track = tracks_[index];
        if (!hasValues(track)) continue;
        const QRect lane(0, kHeightOfSteps + (drawn++ * (room / count)), width(), (room / count) - 1);
        painter.fillRect(lane.adjusted(left(), 0, 0, 0), palette().alternateBase());
        painter.drawText(lane, Qt::AlignVCenter | Qt::TextDontClip, kTracks.at(index).name);
        for (int x = 0; x < std::ssize(track.values) && track.most > 0; ++x) {
            if (std::isnan(track.values[x])) continue;
            const int up = std::max(
                static_cast<int>(static_cast<float>(lane.height()) * std::min(track.values[x] / track.most, 1.0F)), 1);
            painter.fillRect(x - (across / 2), lane.bottom() + 1 - up, across, up,
                             theme::colourOf(kTracks.at(index).ink));
        }
    }
    if (drawn > 0) painter.fillRect(xOf(value()), kHeightOfSteps - 3, 1, room + 3, palette().color(QPalette::Text));
}

void Timeline::paintEvent(QPaintEvent* /*event*/) {
    QPainter painter(this);
    QFont small = font();
    small.setPointSizeF(0.85 * small.pointSizeF());
    painter.setFont(small);
    painter.setPen(theme::quietText());
    painter.drawText(QRect(0, 6, left(), kHeightOfSteps - 6), Qt::AlignVCenter, tr("findings"));
    drawTracks(painter);
    painter.setRenderHint(QPainter::Antialiasing);
    painter.setPen(palette().color(QPalette::Link));
    for (const auto& note : *moment_.all().notes) painter.drawText(QPointF(xOf(note.first) + 2, 10), "⚑");
    drawSteps(painter);
}

void Timeline::drawSteps(QPainter& painter) const {
    const Moment& moment = moment_.all();
    const double y = kHeightOfSteps - 10;
    const QColor wrong = theme::colourOf(Ink::Wrong);
    painter.setPen(QPen(theme::colourOf(Ink::Held), 3));
    painter.drawLine(QPointF(xOf(minimum()), y), QPointF(xOf(maximum()), y));
    painter.drawLine(QPointF(xOf(minimum()), y - 3), QPointF(xOf(minimum()), y + 3));
    for (const Finding& finding : moment.verdict->findings) {
        const QColor colour = isError(finding) ? wrong : theme::colourOf(Ink::Embedding);
        const double x = xOf(finding.step);
        painter.setPen(QPen(colour, 3));
        painter.drawLine(QPointF(x, y), QPointF(xOf(finding.lastStep), y));
        painter.setPen(Qt::NoPen);
        painter.setBrush(colour);
        if (finding.follows.empty()) painter.drawPolygon(QPolygonF({{x - 4, y - 14}, {x + 4, y - 14}, {x, y - 7}}));
    }
    int lastCross = -1;
    int lastDot = -1;
    const bool isCrowded = spacing() < 5;
    for (const int64_t step : stepsToMark(isCrowded)) {
        const StepOutline& outline = moment.trace->steps()[step];
        if (isCrowded && !outline.failed && std::exchange(lastDot, xOf(step)) == xOf(step)) continue;
        const QPointF at(xOf(step), y);
        if (!outline.failed) {
            const bool feeds = outline.listed() > 0 && moment.row < outline.rows;
            const double radius = isCrowded ? 2.5 : std::min(3.5, 0.4 * spacing());
            painter.setPen(Qt::NoPen);
            painter.setBrush(
                theme::colourOf(feeds ? inkOf(outline.originAt(moment.row, outline.fed - 1)) : Ink::Padding));
            painter.drawEllipse(at, radius, radius);
        } else if (std::exchange(lastCross, xOf(step)) != xOf(step)) {
            painter.setPen(QPen(wrong, 2.5));
            painter.drawLines(
                {QLineF(at - QPointF(4, 4), at + QPointF(4, 4)), QLineF(at - QPointF(4, -4), at + QPointF(4, -4))});
        }
    }
    painter.setBrush(Qt::NoBrush);
    painter.setPen(QPen(palette().color(QPalette::Link), hasFocus() ? 2.5 : 1.5));
    painter.drawEllipse(QPointF(xOf(value()), y), 7, 7);
}

}  // namespace genscope::ui
