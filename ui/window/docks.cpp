#include "ui/window/docks.h"

#include <QBuffer>
#include <QDockWidget>

#include "ui/panels/branches_panel.h"
#include "ui/panels/chart_panel.h"
#include "ui/panels/compare_panel.h"
#include "ui/panels/experiment_panels.h"
#include "ui/panels/findings_panel.h"
#include "ui/panels/heads_panel.h"
#include "ui/panels/input_panel.h"
#include "ui/panels/inspector_panel.h"
#include "ui/panels/items_panel.h"
#include "ui/panels/log_panel.h"
#include "ui/panels/model_panel.h"
#include "ui/panels/next_token_panel.h"
#include "ui/panels/numbers_panel.h"
#include "ui/panels/output_panel.h"
#include "ui/panels/requests_panel.h"
#include "ui/panels/source_panel.h"
#include "ui/panels/tensor_panel.h"
#include "ui/panels/timeline_panel.h"
#include "ui/panels/token_panel.h"
#include "ui/panels/watch_panel.h"
#include "ui/panels/workbench_panel.h"
#include "ui/window/script_dialog.h"
#include "ui/window/what_if.h"

namespace genscope::ui {
namespace {

ChartPanel::ChartFunction single(Chart (*make)(const Moment&)) {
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
    const QDockWidget* holder = addDock(name, title, help, panel);
    if constexpr (std::is_base_of_v<Panel, Widget>) {
        connect(holder, &QDockWidget::visibilityChanged, panel, &Panel::refresh, Qt::QueuedConnection);
        connect(this, &DockLayout::rearranged, panel, &Panel::refresh, Qt::QueuedConnection);
    }
    if constexpr (requires { &Widget::failed; }) connect(panel, &Widget::failed, this, &Docks::failed);
    return panel;
}

Docks::Docks(Insides& insides, QAction* addEmbeddings) : insides_(insides), debugger_(insides.debugger()) {
    addPanels(insides, addEmbeddings);
    wireCompare();
    connect(&insides, &Insides::entered, this, [this] { visit(Workspace::Inside); });
    connect(&insides, &Insides::left, this, [this] { leave(Workspace::Inside); });
    connect(&debugger_.document(), &Document::findingSelected, this, &Docks::showFinding);
    connect(&debugger_.document(), &Document::momentChanged, this, &Docks::followMoment);
    connect(&debugger_, &Debugger::replaced, this, [this] {
        if (workspace() != Workspace::Compare) switchTo(traits().home());
    });
    arrange();
}

void Docks::addPanels(Insides& insides, QAction* addEmbeddings) {
    Debugger& debugger = debugger_;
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
    add("model", tr("Model"), tr("The layers. Open one to see its modules and shards"), new ModelPanel(document));
    auto* next =
        add("next", tr("Next token"), tr("What the model predicts at this step"), new NextTokenPanel(document));
    add("tokens", tr("Tokens"), tr("Everything that was fed. A dashed token was chosen but not fed"),
        new TokenPanel(document));
    auto* timeline = add("timeline", tr("Timeline"), tr("A step is one forward call"), new TimelinePanel(document));
    add("findings", tr("Findings"), tr("Which step went wrong, and why. Click one to go there"),
        new FindingsPanel(debugger));
    add("numbers", tr("Numbers"),
        tr("Attention weights, SSM states and the logit lens, at the selected step, layer and head"),
        new NumbersPanel(debugger));
    add("compare", tr("Compare"), tr("Where two runs or models diverge, and why"), new ComparePanel(debugger));
    add("inspector", tr("Inspector"), tr("Every tensor that the step was given"), new InspectorPanel(debugger));
    auto* bench = add("workbench", tr("Embeddings"), tr("Embedding rows, with their nearest tokens"),
                      new WorkbenchPanel(debugger));
    add("requests", tr("Requests"), tr("Each request's settings and result"), new RequestsPanel(document));
    add("log", tr("Log"), tr("Warnings, and what was loaded"), new LogPanel);
    auto* source = add("source", tr("Source"),
                       tr("The line of the selected part, frame or finding, or the one that called the model"),
                       new SourcePanel(debugger_));
    add("output", tr("Output"), tr("What the program prints"), new OutputPanel(debugger));
    add("blocks", tr("Blocks"), tr("Which request held each block and state slot of an inference server's pool"),
        new ChartPanel(document, blockCharts));
    add("lanes", tr("Lanes"), tr("The steps in which each request of an inference server ran"),
        new ChartPanel(document, single(laneChart)));
    auto* inside = add("inside", tr("Inside"), tr("The step's layers, their parts and their operations"),
                       new ItemsPanel(insides, ItemsPanel::Kind::Model));
    auto* stack =
        add("stack", tr("Call stack"), tr("The script's frames and their variables, as they were at this step"),
            new ItemsPanel(insides, ItemsPanel::Kind::Stack));
    add("tensor", tr("Tensor"), tr("The values of the selected part, operation, weight or variable"),
        new TensorPanel(insides));
    add("watch", tr("Watch"), tr("The tensors that you follow from step to step"), new WatchPanel(insides));
    add("branches", tr("Branches"), tr("The branches, bookmarks and notes. F2 renames a branch"),
        new BranchesPanel(debugger));
    auto* heads =
        add("heads", tr("Heads that read the prefix"),
            tr("The share of each head's attention that goes to the latest prefix"), new HeadsPanel(debugger));
    add("effect", tr("Effect on each token"), tr("Each token's probability with the prefix and without it"),
        new EffectPanel(debugger));
    add("sweep", tr("Sweep"), tr("The outputs with the prefix scaled, or blended with another"),
        new SweepPanel(debugger));

    for (const ItemsPanel* tree : {inside, stack})
        connect(tree, &ItemsPanel::tensorWanted, this, [this] { reveal("tensor"); });
    connect(heads, &HeadsPanel::silenceWanted, this, [this] { askWhatIf(insides_, window(), "silence-head"); });
    connect(source, &SourcePanel::linePicked, &insides, &Insides::stepInAt);
    connect(input, &InputPanel::embeddingsActivated, bench, &WorkbenchPanel::showEntry);
    connect(bench, &WorkbenchPanel::occupied, this, [this](bool byEntry) {
        if (byEntry) return reveal("workbench");
        for (const char* name : {"masks", "numbers", "cache"}) {
            if (tabifiedDockWidgets(dock("workbench")).contains(dock(name))) return dock(name)->raise();
        }
    });
    connect(next, &NextTokenPanel::tokenPicked, &debugger,
            [&debugger](int64_t token) { debugger.stepper().chooseInstead(token); });
    connect(timeline, &TimelinePanel::branchPicked, &debugger, &Debugger::showBranch);
}

void Docks::wireCompare() {
    auto* compare = findChild<ComparePanel*>();
    connect(compare, &ComparePanel::roomWanted, this, [this](bool isWanted) {
        if (isWanted) return visit(Workspace::Compare);
        maximised() == dock("compare") ? toggleMaximised(maximised()) : leave(Workspace::Compare);
    });
    connect(this, &DockLayout::rearranged, compare, [this, compare] {
        compare->setRoomy(workspace() == Workspace::Compare || maximised() == dock("compare"));
    });
    connect(&debugger_, &Debugger::comparisonOffered, this,
            [this, compare](const std::array<ComparedSide, 2>& sides, const HostPointer& host, bool isAgreed) {
                if (isAgreed || askToCompare(sides, this)) compare->comparePair(sides, host);
            });
    connect(
        findChild<FindingsPanel*>(), &FindingsPanel::checkWanted, this, [this, compare](const std::string& checkpoint) {
            const TraceReader& trace = *debugger_.document().trace();
            compare->comparePair(
                {ComparedSide{ComparedSide::Kind::Checkpoint, checkpoint},
                 {.text = trace.path(), .branch = trace.branch(), .request = debugger_.document().moment().request}},
                debugger_.host());
        });
    connect(&debugger_, &Debugger::restarted, compare, &ComparePanel::compareWith);
    connect(&debugger_.rerunWatch(), &RerunWatch::reopened, compare, [compare](const QString&, const QString& earlier) {
        if (!earlier.isEmpty()) compare->compareWith(earlier);
    });
}

void Docks::visit(Workspace other) {
    if (other != workspace()) cameFrom_ = workspace();
    if (other != workspace() || other == Workspace::Compare) switchTo(other);
}

void Docks::leave(Workspace other) {
    if (other == workspace()) switchTo(std::exchange(cameFrom_, {}).value_or(traits().home()));
}

void Docks::followMoment() {
    const Traits now = Traits::of(debugger_.document().moment(), debugger_.isScript());
    if (now == traits()) return;
    const bool isOtherKind = now.home() != traits().home();
    if (isOtherKind) cameFrom_.reset();
    switchTo(isOtherKind && workspace() != Workspace::Compare ? now.home() : workspace(), now);
}

/// It leaves alone a workspace that has no place for the view, and a panel that the user has maximised.
void Docks::showFinding(const Finding& finding) {
    const Rule* rule = findRule(finding.rule);
    const bool isAtHome = workspace() == traits().home() && maximised() == nullptr;
    if (!finding.places.empty() && workspace() == Workspace::Inside && debugger_.isLive())
        return insides_.stepInAt(finding.places.front());
    const bool isInPool = !finding.marks.empty() && finding.marks[0].place;
    if (rule != nullptr && isAtHome) reveal(isInPool ? "blocks" : panelFor(rule->view));
}

void Docks::startTyping() {
    reveal("input");
    findChild<InputPanel*>()->startTyping();
}

void Docks::startSearch() {
    reveal("tokens");
    findChild<TokenPanel*>()->startSearch();
}

bool Docks::isSettled() const {
    return std::ranges::all_of(all(), [](const QDockWidget* holder) {
        const auto* panel = dynamic_cast<const Panel*>(holder->widget());
        return panel == nullptr || panel->isSettled();
    });
}

std::vector<std::pair<std::string, std::string>> Docks::pictures() const {
    std::vector<std::pair<std::string, std::string>> files;
    for (const char* name : {"cache", "masks", "state", "placement"}) {
        auto* panel = static_cast<Panel*>(dock(name)->widget());
        if (!isInWorkspace(name)) panel->resize(540, 260);
        panel->refreshNow();
        QBuffer png;
        panel->grab().save(&png, "PNG");
        files.emplace_back(std::string(name) + ".png", png.data().toStdString());
    }
    return files;
}

}  // namespace genscope::ui
