#include "ui/panels/heads_panel.h"

#include <QComboBox>
#include <cmath>
#include <numeric>

#include <fmt/format.h>

#include "ui/widgets/buttons.h"

namespace genscope::ui {
namespace {

/// [layers, heads], summed over these rows of the prefix.
FloatArray sumOver(const HeadShares& found, Range rows) {
    const Shape& shape = found.shares.shape;
    FloatArray sums{{shape[0], shape[1]}};
    for (auto head = found.shares.values.begin(); head != found.shares.values.end(); head += shape[2])
        sums.values.push_back(std::accumulate(head + rows.begin, head + rows.end, 0.0F));
    return sums;
}

std::string describeStrongest(const FloatArray& sums, const std::vector<int64_t>& layers, int64_t step) {
    constexpr size_t kMostNamed = 3;
    std::vector<int64_t> order;
    for (int64_t at = 0; at < std::ssize(sums.values); ++at) {
        if (sums.values[at] > 0) order.push_back(at);
    }
    std::ranges::stable_sort(order, std::greater(), [&](int64_t at) { return sums.values[at]; });
    std::vector<std::string> names;
    for (const int64_t at : std::span(order).first(std::min(kMostNamed, order.size())))
        names.push_back(fmt::format("layer {} head {} ({:.0f}%)", layers[at / sums.shape[1]], at % sums.shape[1],
                                    100 * sums.values[at]));
    return names.empty() ? "No head reads it at this step"
                         : fmt::format("At step {}: {}", step, fmt::join(names, ", "));
}

Chart headsChart(const Moment& moment, const HeadShares& found, Range rows) {
    const auto sums = std::make_shared<const FloatArray>(sumOver(found, rows));
    const Range lines{0, sums->shape[0]};
    const Range heads{0, sums->shape[1]};
    Chart chart{.note = describeStrongest(*sums, found.layers, moment.step()), .heat = {*sums, "share of attention"}};
    chart.x = {"head", heads, heads};
    chart.y = {"layer", lines, lines};
    chart.y.namesOnly = found.layers.back() != lines.end - 1;
    for (int64_t line = 0; line < lines.end; ++line) {
        if (chart.y.namesOnly) chart.y.names[line] = std::to_string(found.layers[line]);
        if (found.layers[line] == moment.layer) chart.selected = {{only(moment.head), only(line)}};
    }
    chart.spotAt = [=, layers = found.layers, step = moment.step()](int64_t head, int64_t line) -> Spot {
        if (!heads.contains(head) || !lines.contains(line)) return {};
        return {.text = fmt::format("At step {}, head {} of layer {} gives the prefix {:.1f}% of its attention.\nRows "
                                    "whose values are near zero do not count.",
                                    step, head, layers[line], 100 * sums->values[(line * heads.end) + head]),
                .layer = layers[line],
                .head = head};
    };
    return chart;
}

}  // namespace

QString whyNoPrefix() {
    return QObject::tr("Drop a soft prompt or other embeddings on the window, and press Run.");
}

HeadsPanel::HeadsPanel(Debugger& debugger)
    : ChartPanel(debugger.document(), [this](const Moment& moment) { return std::vector{chartOf(moment)}; }),
      debugger_(debugger),
      rows_(new QComboBox) {
    rows_->setObjectName("prefixRows");
    rows_->setSizeAdjustPolicy(QComboBox::AdjustToContents);
    addControl(buttonFor("silenceHead", tr("Silence the Head…"), tr("Run this step again without the selected head"),
                         [this] { Q_EMIT silenceWanted(); }));
    addControl(rows_);
    connect(rows_, &QComboBox::activated, this, &Panel::refresh);
    connect(&debugger, &Debugger::changed, this, &Panel::refresh, Qt::QueuedConnection);
}

void HeadsPanel::offerRows(const Prefix& prefix) {
    constexpr int kMostListed = 256;
    const auto count = static_cast<int>(prefix.slots.size());
    rows_->clear();
    rows_->addItem(tr("all its rows"), QPoint(0, count));
    for (int row = 0; row < std::min(count, kMostListed) && count > 1; ++row)
        rows_->addItem(tr("row %1").arg(row), QPoint(row, row + 1));
}

Chart HeadsPanel::chartOf(const Moment& moment) {
    const auto prefix = prefix_.of(moment);
    rows_->setVisible(prefix != nullptr);
    findChild<QToolButton*>("silenceHead")->setVisible(prefix != nullptr && debugger_.canGoOn());
    if (!prefix) return {.whyEmpty = whyNoPrefix().toStdString()};
    if (std::exchange(offered_, prefix) != prefix) offerRows(*prefix);
    if (!debugger_.isLive())
        return {.whyEmpty = debugger_.canGoOn() ? "This needs the model. Step In (F11) loads it."
                                                : "A recording holds no attention weights."};
    const std::pair key(StepKey::of(debugger_), prefix);
    const auto found = shares_.get(debugger_, key, tr("Reading the heads"),
                                   [key, target = debugger_.target()](const Progress& progress) {
                                       return headsReading(*target, key.first.place, *key.second, progress);
                                   });
    if (!found) return {.whyEmpty = shares_.whyNone(debugger_, key).toStdString()};
    if (found->layers.empty()) return {.whyEmpty = "No attention weights were seen in this step."};
    const QPoint rows = rows_->currentData().toPoint();
    return headsChart(moment, *found, {rows.x(), rows.y()});
}

}  // namespace genscope::ui
