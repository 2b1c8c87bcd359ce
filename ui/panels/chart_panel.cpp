#include "ui/panels/chart_panel.h"

#include "core/base/scratch.h"
#include "core/charts/chart_data.h"
#include "core/io/npy.h"
#include "ui/widgets/plot_library.h"
#include "ui/widgets/text.h"
#include "ui/widgets/theme.h"

namespace genscope::ui {

namespace {

void saveData(Chart chart, QWidget& panel) {
    QString filter;
    QString name = QFileDialog::getSaveFileName(&panel, QObject::tr("Save Data"), panel.objectName() + ".csv",
                                                QObject::tr("CSV (*.csv);;NumPy (*.npy)"), &filter);
    if (name.isEmpty()) return;
    if (QFileInfo(name).suffix().isEmpty()) name += filter.contains("npy") ? ".npy" : ".csv";
    const Path path = pathOf(name);
    chart.makeLines(chart.y.all, atLeast(chart.y.all, 1).size());
    name.endsWith(".npy") ? writeNpy(path, numbersOf(chart)) : replaceFile(path, {csvOf(chart)});
}

}  // namespace

void wireChart(ChartView& view, QWidget& panel, Document& document,
               const std::function<void(const QString&)>& complain) {
    QObject::connect(&view, &ChartView::pointed, &document.selection(), &Selection::pointAt);
    QObject::connect(&view, &ChartView::picked, &panel, [&document](const Spot& spot) {
        if (spot.step) document.selectStep(*spot.step);
        if (spot.request) document.selection().setRequest(spot.request);
        if (spot.layer) document.selection().setLayer(*spot.layer);
        if (spot.head) document.selection().setHead(*spot.head);
    });
    // A zoom outlasts steps and branches, but means nothing in another trace.
    const auto pathOnView = [&document] { return document.trace() != nullptr ? document.trace()->path() : Path(); };
    QObject::connect(&document, &Document::momentChanged, &view, [&view, pathOnView, path = pathOnView()]() mutable {
        if (std::exchange(path, pathOnView()) != pathOnView()) view.resetZoom();
    });
    QAction* copy = view.plot()->addAction(QObject::tr("Copy as PNG"), QKeySequence::Copy, &panel,
                                           [&panel] { QApplication::clipboard()->setImage(panel.grab().toImage()); });
    QAction* save =
        view.plot()->addAction(QObject::tr("Save Data…"), QKeySequence(Qt::Key_S), &panel, [&view, &panel, complain] {
            try {
                saveData(view.chart(), panel);
            } catch (const InputError& error) {
                complain(shown(error.what()));
            }
        });
    for (QAction* action : {copy, save}) action->setShortcutContext(Qt::WidgetShortcut);
}

ChartPanel::ChartPanel(Document& document, ChartFunction maker)
    : Panel(document),
      maker_(std::move(maker)),
      problem_(plainLabel()),
      panes_(new QHBoxLayout),
      footer_(new QHBoxLayout),
      legend_(new Legend) {
    problem_->setSizePolicy(QSizePolicy::Ignored, QSizePolicy::Fixed);
    problem_->hide();
    column().addWidget(problem_);
    column().addLayout(panes_, 1);
    column().addLayout(footer_);
    footer_->addWidget(legend_, 1);
    views_.push_back(addView());  // so that it can be given the keyboard before it has been shown
    connect(&document.selection(), &Selection::pointed, this, [this] {
        for (ChartView* view : views()) view->light(this->document().selection().slot());
    });
    connect(&document, &Document::findingSelected, this, [this](const Finding& finding) {
        pickedRule_ = finding.rule;
        for (ChartView* view : views_) view->resetZoom();
        // The selection may be as it was, and then no new moment comes.
        QMetaObject::invokeMethod(this, &Panel::refresh, Qt::QueuedConnection);
    });
}

void ChartPanel::addControl(QWidget* control) {
    footer_->addWidget(control);
}

std::vector<ChartView*> ChartPanel::views() const {
    std::vector<ChartView*> used;
    std::ranges::copy_if(views_, std::back_inserter(used), [](const ChartView* view) { return !view->isHidden(); });
    return used;
}

ChartView* ChartPanel::addView() {
    auto* view = new ChartView;
    panes_->addWidget(view, 1);
    wireChart(*view, *this, document(), [this](const QString& message) { Q_EMIT failed(message); });
    return view;
}

void ChartPanel::present(const Moment& moment) {
    Moment picked = moment;
    picked.pickedRule = pickedRule_;
    std::vector<Chart> charts = maker_(picked);
    // Above one pane of several it would be cut short, and seem to be about that pane.
    problem_->setText(charts.size() > 1 ? shown(std::exchange(charts.front().problem, {})) : QString());
    problem_->setVisible(!problem_->text().isEmpty());
    QPalette colours;
    colours.setColor(QPalette::Text, theme::colourOf(Ink::Wrong));
    problem_->setPalette(colours);
    while (views_.size() < charts.size()) views_.push_back(addView());
    std::vector<Ink> inks;
    for (size_t pane = 0; pane < views_.size(); ++pane) {
        views_[pane]->setVisible(pane < charts.size());
        if (pane < charts.size()) std::ranges::copy(charts[pane].legend(), std::back_inserter(inks));
        views_[pane]->setChart(pane < charts.size() ? std::move(charts[pane]) : Chart());
        views_[pane]->light(document().selection().slot());
    }
    std::ranges::sort(inks);
    inks.erase(std::unique(inks.begin(), inks.end()), inks.end());
    legend_->setInks(inks);
}

ChartPanel* makeStatePanel(Document& document) {
    auto* figure = new QComboBox;
    figure->addItems({QObject::tr("colour by norm"), QObject::tr("colour by change")});
    figure->setToolTip(QObject::tr(
        "Norm is the L2 norm of a head's state after the step. Change is the norm of what the step added to it."));
    auto* panel = new ChartPanel(document, [figure](const Moment& moment) {
        std::vector<Chart> charts = stateCharts(moment, static_cast<StateFigure>(figure->currentIndex()));
        figure->setVisible(charts.size() > 1);
        return charts;
    });
    panel->addControl(figure);
    QObject::connect(figure, &QComboBox::currentIndexChanged, panel, &Panel::refresh);
    return panel;
}

}  // namespace genscope::ui
