#include "ui/window/docks.h"

#include <QBuffer>
#include <QDockWidget>

#include "ui/panels/chart_panel.h"
#include "ui/panels/compare_panel.h"
#include "ui/panels/findings_panel.h"
#include "ui/panels/input_panel.h"
#include "ui/panels/inspector_panel.h"
#include "ui/panels/log_panel.h"
#include "ui/panels/model_panel.h"
#include "ui/panels/next_token_panel.h"
#include "ui/panels/numbers_panel.h"
#include "ui/panels/output_panel.h"
#include "ui/panels/requests_panel.h"
#include "ui/panels/source_panel.h"
#include "ui/panels/timeline_panel.h"
#include "ui/panels/token_strip.h"
#include "ui/panels/workbench_panel.h"
#include "ui/window/script_dialog.h"

namespace genscope::ui {
namespace {

ChartPanel::ChartFunction single(Chart (*make)(const Moment&)) {
    return [make](const Moment& moment) {
        std::vector<Chart> charts;
        charts.push_back(make(moment));
        return charts;
    };
}

}  // namespace

template <typename Widget>
Widget* Docks::add(QDockWidget*& holder, const QString& name, const QString& title, const QString& help,
                   Widget* panel) {
    holder = new QDockWidget(title, this);
    holder->setObjectName(name + "Dock");
    holder->setWidget(panel);
    holder->setFeatures(QDockWidget::DockWidgetMovable | QDockWidget::DockWidgetClosable |
                        QDockWidget::DockWidgetFloatable);
    holder->setToolTip(help);
    panel->installEventFilter(this);
    panel->setObjectName(name);
    docks_ << holder;
    connect(holder, &QDockWidget::visibilityChanged, this, &Docks::fitTitles, Qt::QueuedConnection);
    connect(holder, &QDockWidget::topLevelChanged, this, &Docks::fitTitles, Qt::QueuedConnection);
    if constexpr (std::is_base_of_v<Panel, Widget>) {
        connect(holder, &QDockWidget::visibilityChanged, panel, &Panel::refresh, Qt::QueuedConnection);
    }
    if constexpr (requires { &Widget::failed; }) connect(panel, &Widget::failed, this, &Docks::failed);
    return panel;
}

Docks::Docks(Debugger& debugger, QAction* addEmbeddings) : debugger_(debugger) {
    setWindowFlags(Qt::Widget);
    setDockOptions(AllowNestedDocks | AllowTabbedDocks | GroupedDragging);
    setTabPosition(Qt::AllDockWidgetAreas, QTabWidget::North);
    Document& document = debugger.document();
    add(dock_.cache, "cache", tr("Cache positions"), tr("What each step found in the cache, and which slots it wrote"),
        new ChartPanel(document, single(cacheChart)));
    add(dock_.masks, "masks", tr("Masks"), tr("Which keys each query may attend to. Earlier steps are paler"),
        new ChartPanel(document, maskCharts));
    add(dock_.state, "state", tr("SSM state"), tr("What the recurrent (state-space) layers remember, head by head"),
        makeStatePanel(document));
    add(dock_.placement, "placement", tr("Placement"), tr("Which device holds each layer's weights, cache and inputs"),
        new ChartPanel(document, single(placementChart)));
    input_ = add(dock_.input, "input", tr("Input"), tr("Text, ids and embeddings, in the order in which they are fed"),
                 new InputPanel(debugger, addEmbeddings));
    add(dock_.model, "model", tr("Model"), tr("The layers. Open one to see its modules and shards"),
        new ModelPanel(document));
    auto* next = add(dock_.next, "next", tr("Next token"), tr("What the model predicts at this step"),
                     new NextTokenPanel(document));
    add(dock_.tokens, "tokens", tr("Tokens"), tr("Everything that was fed. A dashed token was chosen but not fed"),
        new TokenPanel(document));
    auto* timeline =
        add(dock_.timeline, "timeline", tr("Timeline"), tr("A step is one forward call"), new TimelinePanel(document));
    add(dock_.findings, "findings", tr("Findings"), tr("Which step went wrong, and why. Click one to go there"),
        new FindingsPanel(document));
    add(dock_.numbers, "numbers", tr("Numbers"), tr("The full tensors behind the selected step, layer and head"),
        new NumbersPanel(debugger));
    auto* compare = add(dock_.compare, "compare", tr("Compare"), tr("Where two runs or models diverge, and why"),
                        new ComparePanel(debugger));
    add(dock_.inspector, "inspector", tr("Inspector"), tr("Every tensor that the step was given"),
        new InspectorPanel(debugger));
    auto* bench = add(dock_.workbench, "workbench", tr("Embeddings"), tr("Embedding rows, before they are fed"),
                      new WorkbenchPanel(debugger));
    add(dock_.requests, "requests", tr("Requests"), tr("Each request's settings and result"),
        new RequestsPanel(document));
    add(dock_.log, "log", tr("Log"), tr("Warnings, and what was loaded"), new LogPanel);
    add(dock_.source, "source", tr("Source"), tr("The line of the program that called the model at this step"),
        new SourcePanel(document));
    add(dock_.output, "output", tr("Output"), tr("What the program prints"), new OutputPanel(debugger));
    add(dock_.blocks, "blocks", tr("Blocks"),
        tr("Which request held each block and state slot of an inference server's pool"),
        new ChartPanel(document, blockCharts));
    add(dock_.lanes, "lanes", tr("Lanes"), tr("The steps in which each request of an inference server ran"),
        new ChartPanel(document, single(laneChart)));

    connect(input_, &InputPanel::embeddingsActivated, bench, &WorkbenchPanel::showEntry);
    connect(bench, &WorkbenchPanel::occupied, this, [this](bool byEntry) {
        if (byEntry) return reveal(dock_.workbench);
        if (tabifiedDockWidgets(dock_.workbench).contains(dock_.masks)) dock_.masks->raise();
    });
    connect(next, &NextTokenPanel::tokenPicked, &debugger,
            [&debugger](int64_t token) { debugger.stepper().chooseInstead(token); });
    connect(compare, &ComparePanel::roomWanted, this, &Docks::giveCompareAll);
    connect(&debugger, &Debugger::comparisonOffered, this,
            [this, compare](const std::array<ComparedSide, 2>& sides, bool isAgreed) {
                if (isAgreed || askToCompare(sides, this)) compare->comparePair(sides);
            });
    connect(&debugger, &Debugger::restarted, compare, &ComparePanel::compareWith);
    connect(&debugger.rerunWatch(), &RerunWatch::reopened, compare, [compare](const QString&, const QString& earlier) {
        if (!earlier.isEmpty()) compare->compareWith(earlier);
    });
    connect(
        dock_.compare->toggleViewAction(), &QAction::toggled, this,
        [this] {
            if (dock_.compare->isHidden()) giveCompareAll(false);
        },
        Qt::QueuedConnection);
    connect(timeline, &TimelinePanel::branchPicked, &debugger, &Debugger::showBranch);
    connect(&document, &Document::findingSelected, this, [this](const Finding& finding) {
        if (usualLayout_) return;
        if (const Rule* rule = findRule(finding.rule)) reveal(dockFor(rule->view));
        if (!finding.marks.empty() && finding.marks[0].place) reveal(dock_.blocks);
    });
    connect(&document, &Document::momentChanged, this, [this, &debugger, &document] {
        if (usualLayout_) return;
        fitProgram(debugger, document.moment());
        fitServer(document.moment());
    });
    arrange();
}

void Docks::giveCompareAll(bool isGiven) {
    if (isGiven == usualLayout_.has_value()) return;
    if (isGiven) {
        usualLayout_ = savedLayout();
        for (QDockWidget* holder : docks_) holder->setVisible(holder == dock_.compare);
    } else {
        restore(std::exchange(usualLayout_, {}).value_or(QByteArray()));
        fitProgram(debugger_, debugger_.document().moment());
        fitServer(debugger_.document().moment());
    }
    static_cast<ComparePanel*>(dock_.compare->widget())->setRoomy(isGiven);
}

void Docks::fitProgram(const Debugger& debugger, const Moment& moment) {
    if (std::exchange(hasOutput_, debugger.isScript()) != debugger.isScript()) {
        dock_.output->setVisible(hasOutput_);
        (hasOutput_ ? dock_.output : dock_.placement)->raise();
    }
    const bool isProgram = moment.trace && !moment.trace->session().command.empty();
    if (std::exchange(hasSource_, isProgram) == isProgram) return;
    dock_.source->setVisible(isProgram);
    resizeAll();
}

void Docks::fitServer(const Moment& moment) {
    const bool hasPool = moment.whole || !moment.occupancy->isEmpty();
    if (std::exchange(hasPool_, hasPool) == hasPool) return;
    for (QDockWidget* holder : {dock_.blocks, dock_.lanes}) holder->setVisible(hasPool);
    (hasPool ? dock_.blocks : dock_.state)->raise();
    (hasPool ? dock_.lanes : hasOutput_ ? dock_.output : dock_.placement)->raise();
}

QDockWidget* Docks::dockFor(RuleView view) const {
    switch (view) {
        case RuleView::Cache: return dock_.cache;
        case RuleView::Masks: return dock_.masks;
        case RuleView::State: return dock_.state;
        case RuleView::Placement: return dock_.placement;
        case RuleView::Requests: return dock_.requests;
        case RuleView::Inputs: break;
    }
    return dock_.inspector;
}

void Docks::startTyping() {
    reveal(dock_.input);
    input_->startTyping();
}

void Docks::reveal(QDockWidget* holder, bool focus) {
    holder->show();
    holder->raise();
    const auto children = holder->widget()->findChildren<QWidget*>();
    const auto first = std::ranges::find_if(children, [](const QWidget* child) {
        const bool isMain = child->inherits("QCustomPlot") || child->inherits("QAbstractScrollArea") ||
                            child->inherits("QAbstractSlider");
        return isMain && (child->focusPolicy() & Qt::TabFocus) != 0 && child->isVisible();
    });
    if (focus && first != children.end()) (*first)->setFocus(Qt::ShortcutFocusReason);
}

void Docks::restore(const QByteArray& layout) {
    // The window may be shown only after two things have been given to compare.
    if (usualLayout_) {
        usualLayout_ = layout;
        return;
    }
    if (!restoreState(layout, kLayoutVersion)) return arrange();
    // These follow what is open, and not what was.
    dock_.source->setVisible(hasSource_);
    dock_.output->setVisible(hasOutput_);
    for (QDockWidget* holder : {dock_.blocks, dock_.lanes}) holder->setVisible(hasPool_);
}

void Docks::arrange() {
    if (std::exchange(usualLayout_, {})) static_cast<ComparePanel*>(dock_.compare->widget())->setRoomy(false);
    for (QDockWidget* holder : docks_) {
        holder->setFloating(false);
        removeDockWidget(holder);
    }
    const auto split = [this](QDockWidget* first, QDockWidget* second, Qt::Orientation way) {
        first->show();
        splitDockWidget(first, second, way);
        second->show();
    };
    addDockWidget(Qt::LeftDockWidgetArea, dock_.input);
    split(dock_.input, dock_.tokens, Qt::Horizontal);
    split(dock_.input, dock_.model, Qt::Vertical);
    split(dock_.model, dock_.next, Qt::Vertical);
    split(dock_.tokens, dock_.cache, Qt::Vertical);
    split(dock_.cache, dock_.state, Qt::Vertical);
    split(dock_.state, dock_.timeline, Qt::Vertical);
    split(dock_.cache, dock_.masks, Qt::Horizontal);
    split(dock_.state, dock_.placement, Qt::Horizontal);
    split(dock_.timeline, dock_.findings, Qt::Horizontal);
    split(dock_.findings, dock_.source, Qt::Horizontal);
    dock_.source->setVisible(hasSource_);
    for (const auto& [front, behind] : {std::pair{dock_.cache, dock_.compare},
                                        {dock_.masks, dock_.workbench},
                                        {dock_.state, dock_.numbers},
                                        {dock_.state, dock_.requests},
                                        {dock_.state, dock_.blocks},
                                        {dock_.placement, dock_.lanes},
                                        {dock_.placement, dock_.inspector},
                                        {dock_.placement, dock_.output},
                                        {dock_.findings, dock_.log}}) {
        tabifyDockWidget(front, behind);
        behind->setVisible(behind == dock_.output                            ? hasOutput_
                           : behind == dock_.blocks || behind == dock_.lanes ? hasPool_
                                                                             : behind != dock_.log);
        front->raise();
    }
    resizeAll();
}

void Docks::resizeAll() {
    const int across = std::max(width(), 1000);
    const int down = std::max(height(), 600);
    constexpr int kSide = 270;
    constexpr int kTokens = 74;
    const int bottom = hasSource_ ? 2 * down / 7 : 108;
    const int half = (across - kSide) / 2;
    const int view = (down - kTokens - bottom) / 2;
    resizeDocks({dock_.input, dock_.tokens}, {kSide, across - kSide}, Qt::Horizontal);
    resizeDocks({dock_.cache, dock_.masks, dock_.state, dock_.placement}, {half, half, half, half}, Qt::Horizontal);
    resizeDocks({dock_.timeline, dock_.findings, dock_.source},
                hasSource_ ? QList{2 * half / 5, 4 * half / 5, 4 * half / 5} : QList{4 * half / 5, 6 * half / 5, half},
                Qt::Horizontal);
    resizeDocks({dock_.tokens, dock_.cache, dock_.state, dock_.timeline}, {kTokens, view + 12, view - 12, bottom},
                Qt::Vertical);
    resizeDocks({dock_.input, dock_.model, dock_.next}, {down / 5, 11 * down / 25, 9 * down / 25}, Qt::Vertical);
}

bool Docks::eventFilter(QObject* /*panel*/, QEvent* event) {
    // A dock's tooltip is for its title, and would hide a chart's readout.
    return event->type() == QEvent::ToolTip;
}

bool Docks::isSettled() const {
    return std::ranges::all_of(docks_, [](const QDockWidget* holder) {
        const auto* panel = dynamic_cast<const Panel*>(holder->widget());
        return panel == nullptr || panel->isSettled();
    });
}

void Docks::fitTitles() {
    // A tab already names its dock, and can be dragged, so a title bar under it would only take room.
    for (QDockWidget* holder : docks_) {
        const bool hasTab =
            !holder->isFloating() && std::ranges::any_of(tabifiedDockWidgets(holder), &QWidget::isVisible);
        QWidget* blank = holder->titleBarWidget();
        if (hasTab == (blank != nullptr)) continue;
        holder->setTitleBarWidget(hasTab ? new QWidget(holder) : nullptr);
        delete blank;
    }
}

std::vector<std::pair<std::string, std::string>> Docks::pictures() const {
    std::vector<std::pair<std::string, std::string>> files;
    for (const QDockWidget* holder : {dock_.cache, dock_.masks, dock_.state, dock_.placement}) {
        auto* panel = static_cast<Panel*>(holder->widget());
        panel->refreshNow();
        QBuffer png;
        panel->grab().save(&png, "PNG");
        files.emplace_back(panel->objectName().toStdString() + ".png", png.data().toStdString());
    }
    return files;
}

}  // namespace genscope::ui
