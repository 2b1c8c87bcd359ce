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

namespace genscope::ui {
namespace {

ChartPanel::Maker single(Chart (*make)(const Moment&)) {
    return [make](const Moment& moment) {
        std::vector<Chart> charts;
        charts.push_back(make(moment));
        return charts;
    };
}

const char* panelFor(RuleView view) {
    switch (view) {
        case RuleView::Cache: return "cache";
        case RuleView::Masks: return "masks";
        case RuleView::State: return "state";
        case RuleView::Placement: return "placement";
        case RuleView::Requests: return "requests";
        case RuleView::Inputs: break;
    }
    return "inspector";
}

}  // namespace

template <typename Widget>
Widget* Docks::add(const QString& name, const QString& title, const QString& help, Widget* panel) {
    auto* holder = new QDockWidget(title, this);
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

Docks::Docks(Debugger& debugger, QAction* addEmbeddings) {
    setWindowFlags(Qt::Widget);
    setDockOptions(AllowNestedDocks | AllowTabbedDocks | GroupedDragging);
    setTabPosition(Qt::AllDockWidgetAreas, QTabWidget::North);
    Document& document = debugger.document();
    add("cache", tr("Cache positions"), tr("What each step found in the cache, and which slots it wrote"),
        new ChartPanel(document, single(cacheChart)));
    add("masks", tr("Masks"), tr("Which keys each query may attend to. Earlier steps are paler"),
        new ChartPanel(document, maskCharts));
    add("state", tr("SSM state"), tr("What the recurrent (state-space) layers remember, head by head"),
        makeStatePanel(document));
    add("placement", tr("Placement"), tr("Which device holds each layer's weights, cache and inputs"),
        new ChartPanel(document, single(placementChart)));
    auto* input = add("input", tr("Input"), tr("Text, ids and embeddings, in the order in which they are fed"),
                      new InputPanel(debugger, addEmbeddings));
    add("model", tr("Model"), tr("The layers. Open one to see its blocks and shards"), new ModelPanel(document));
    auto* next =
        add("next", tr("Next token"), tr("What the model predicts at this step"), new NextTokenPanel(document));
    add("tokens", tr("Tokens"), tr("All that was fed. A dashed token was chosen, and not fed"),
        new TokenPanel(document));
    auto* timeline = add("timeline", tr("Timeline"), tr("A step is one forward call"), new TimelinePanel(document));
    add("findings", tr("Findings"), tr("Which step went wrong, and why. Click one to go there"),
        new FindingsPanel(document));
    add("numbers", tr("Numbers"), tr("The full tensors behind the selected step, layer and head"),
        new NumbersPanel(debugger));
    auto* compare = add("compare", tr("Compare"), tr("Where this trace parts from another branch or trace"),
                        new ComparePanel(document));
    add("inspector", tr("Inspector"), tr("Every tensor that the step was given"), new InspectorPanel(debugger));
    auto* bench =
        add("workbench", tr("Embeddings"), tr("A block of embeddings, before it is fed"), new WorkbenchPanel(debugger));
    add("requests", tr("Requests"), tr("What each call asked for, and what came of it"), new RequestsPanel(document));
    add("log", tr("Log"), tr("Warnings, and what was loaded"), new LogPanel);
    add("source", tr("Source"), tr("The line of the program that called for this step"), new SourcePanel(document));
    add("output", tr("Output"), tr("What the program prints"), new OutputPanel(debugger));
    add("blocks", tr("Blocks"), tr("Which request held each block and state slot of a serving engine's pool"),
        new ChartPanel(document, blockCharts));
    add("lanes", tr("Lanes"), tr("The steps in which each request of a serving engine ran"),
        new ChartPanel(document, single(laneChart)));

    connect(input, &InputPanel::embeddingsActivated, bench, &WorkbenchPanel::showBlock);
    connect(bench, &WorkbenchPanel::occupied, this, [this](bool byBlock) {
        if (byBlock) return reveal("workbench");
        if (tabifiedDockWidgets(dock("workbench")).contains(dock("masks"))) dock("masks")->raise();
    });
    connect(next, &NextTokenPanel::tokenPicked, &debugger,
            [&debugger](int64_t token) { debugger.stepper().chooseInstead(token); });
    connect(&debugger, &Debugger::restarted, compare, &ComparePanel::compareWith);
    connect(timeline, &TimelinePanel::branchPicked, &debugger, &Debugger::showBranch);
    connect(&document, &Document::findingSelected, this, [this](const Finding& finding) {
        if (const Rule* rule = findRule(finding.rule)) reveal(panelFor(rule->view));
        if (!finding.marks.empty() && finding.marks[0].place) reveal("blocks");
    });
    connect(&document, &Document::momentChanged, this, [this, &debugger, &document] {
        fitProgram(debugger, document.moment());
        fitEngine(document.moment());
    });
    arrange();
}

void Docks::fitProgram(const Debugger& debugger, const Moment& moment) {
    if (std::exchange(hasOutput_, debugger.isScript()) != debugger.isScript()) {
        dock("output")->setVisible(hasOutput_);
        dock(hasOutput_ ? "output" : "placement")->raise();
    }
    const bool isProgram = !moment.trace->session().command.empty();
    if (std::exchange(hasSource_, isProgram) == isProgram) return;
    dock("source")->setVisible(isProgram);
    resizeAll();
}

void Docks::fitEngine(const Moment& moment) {
    const bool hasPool = moment.whole || !moment.occupancy->isEmpty();
    if (std::exchange(hasPool_, hasPool) == hasPool) return;
    for (const char* name : {"blocks", "lanes"}) dock(name)->setVisible(hasPool);
    dock(hasPool ? "blocks" : "state")->raise();
    dock(hasPool ? "lanes" : hasOutput_ ? "output" : "placement")->raise();
}

QDockWidget* Docks::dock(const QString& name) const {
    return findChild<QDockWidget*>(name + "Dock");
}

void Docks::reveal(const QString& name, bool focus) {
    QDockWidget* holder = dock(name);
    if (holder == nullptr) return;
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
    if (!restoreState(layout, kLayoutVersion)) return arrange();
    // These follow what is open, and not what was.
    dock("source")->setVisible(hasSource_);
    dock("output")->setVisible(hasOutput_);
    for (const char* name : {"blocks", "lanes"}) dock(name)->setVisible(hasPool_);
}

void Docks::arrange() {
    for (QDockWidget* holder : docks_) {
        holder->setFloating(false);
        removeDockWidget(holder);
    }
    const auto split = [this](const char* first, const char* second, Qt::Orientation way) {
        dock(first)->show();
        splitDockWidget(dock(first), dock(second), way);
        dock(second)->show();
    };
    addDockWidget(Qt::LeftDockWidgetArea, dock("input"));
    split("input", "tokens", Qt::Horizontal);
    split("input", "model", Qt::Vertical);
    split("model", "next", Qt::Vertical);
    split("tokens", "cache", Qt::Vertical);
    split("cache", "state", Qt::Vertical);
    split("state", "timeline", Qt::Vertical);
    split("cache", "masks", Qt::Horizontal);
    split("state", "placement", Qt::Horizontal);
    split("timeline", "findings", Qt::Horizontal);
    split("findings", "source", Qt::Horizontal);
    dock("source")->setVisible(hasSource_);
    for (const auto& [front, behind] : {std::pair{"cache", "compare"},
                                        {"masks", "workbench"},
                                        {"state", "numbers"},
                                        {"state", "requests"},
                                        {"state", "blocks"},
                                        {"placement", "lanes"},
                                        {"placement", "inspector"},
                                        {"placement", "output"},
                                        {"findings", "log"}}) {
        tabifyDockWidget(dock(front), dock(behind));
        const std::string_view name = behind;
        dock(behind)->setVisible(name == "output"                      ? hasOutput_
                                 : name == "blocks" || name == "lanes" ? hasPool_
                                                                       : name != "log");
        dock(front)->raise();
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
    resizeDocks({dock("input"), dock("tokens")}, {kSide, across - kSide}, Qt::Horizontal);
    resizeDocks({dock("cache"), dock("masks"), dock("state"), dock("placement")}, {half, half, half, half},
                Qt::Horizontal);
    resizeDocks({dock("timeline"), dock("findings"), dock("source")},
                hasSource_ ? QList{2 * half / 5, 4 * half / 5, 4 * half / 5} : QList{4 * half / 5, 6 * half / 5, half},
                Qt::Horizontal);
    resizeDocks({dock("tokens"), dock("cache"), dock("state"), dock("timeline")},
                {kTokens, view + 12, view - 12, bottom}, Qt::Vertical);
    resizeDocks({dock("input"), dock("model"), dock("next")}, {down / 5, 11 * down / 25, 9 * down / 25}, Qt::Vertical);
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
    for (const char* name : {"cache", "masks", "state", "placement"}) {
        auto* panel = findChild<ChartPanel*>(name);
        panel->refreshNow();
        QBuffer png;
        panel->grab().save(&png, "PNG");
        files.emplace_back(std::string(name) + ".png", png.data().toStdString());
    }
    return files;
}

}  // namespace genscope::ui
