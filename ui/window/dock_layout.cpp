#include "ui/window/dock_layout.h"

#include <QApplication>
#include <QDockWidget>
#include <QTabBar>

namespace genscope::ui {
namespace {

using Leaves = std::vector<std::pair<const Area*, QSize>>;

Qt::Orientation otherWay(Qt::Orientation way) {
    return way == Qt::Horizontal ? Qt::Vertical : Qt::Horizontal;
}

void measure(const Area& area, Qt::Orientation way, QSize size, Leaves& leaves) {
    if (area.parts.empty()) leaves.emplace_back(&area, size);
    int total = 0;
    for (const Area& part : area.parts) total += part.weight;
    for (const Area& part : area.parts) {
        QSize own = size;
        int& along = way == Qt::Horizontal ? own.rwidth() : own.rheight();
        along = along * part.weight / total;
        measure(part, otherWay(way), own, leaves);
    }
}

}  // namespace

DockLayout::DockLayout() {
    setWindowFlags(Qt::Widget);
    setDockOptions(AllowNestedDocks | AllowTabbedDocks | GroupedDragging);
    setTabPosition(Qt::AllDockWidgetAreas, QTabWidget::North);
    blank_ = saveState(kLayoutVersion);
    connect(qApp, &QApplication::focusChanged, this, [this](const QWidget*, const QWidget* now) {
        for (QDockWidget* holder : docks_) lastUsed_ = holder->isAncestorOf(now) ? holder : lastUsed_;
    });
    connect(this, &QMainWindow::tabifiedDockWidgetActivated, this, [this](QDockWidget* holder) { lastUsed_ = holder; });
}

DockLayout::~DockLayout() {
    // The focus moves while the panels are deleted, which is after this object's members.
    disconnect(qApp, nullptr, this, nullptr);
    disconnect(this, nullptr, this, nullptr);
}

QDockWidget* DockLayout::addDock(const QString& name, const QString& title, const QString& help, QWidget* panel) {
    auto* holder = new QDockWidget(title, this);
    holder->setObjectName(name + "Dock");
    holder->setWidget(panel);
    holder->setToolTip(tr("%1. Double-click the title to maximise it").arg(help));
    holder->installEventFilter(this);
    panel->installEventFilter(this);
    panel->setObjectName(name);
    docks_ << holder;
    connect(holder, &QDockWidget::visibilityChanged, this, &DockLayout::fitTitles, Qt::QueuedConnection);
    connect(holder, &QDockWidget::topLevelChanged, this, &DockLayout::fitTitles, Qt::QueuedConnection);
    return holder;
}

QDockWidget* DockLayout::dock(const QString& name) const {
    return *std::ranges::find(docks_, name + "Dock", &QObject::objectName);
}

bool DockLayout::isInWorkspace(const QString& name) const {
    return !dock(name)->isHidden();
}

QDockWidget* DockLayout::current() const {
    return lastUsed_ != nullptr && !lastUsed_->isHidden() ? lastUsed_ : dock(hostIn(workspace_));
}

QVariantMap DockLayout::savedLayouts() {
    if (isRestored_ && maximised_ == nullptr) layouts_[key()] = saveState(kLayoutVersion);
    return layouts_;
}

void DockLayout::restore(const QVariantMap& layouts) {
    layouts_ = layouts;
    isRestored_ = true;
    lay();
}

void DockLayout::switchTo(Workspace workspace, const Traits& traits) {
    if (workspace == workspace_ && traits == traits_ && maximised_ == nullptr) return;
    savedLayouts();
    workspace_ = workspace;
    traits_ = traits;
    lay();
}

void DockLayout::clear() {
    maximised_ = nullptr;
    for (QDockWidget* holder : docks_) {
        holder->setFloating(false);
        removeDockWidget(holder);
    }
    // Qt keeps a removed dock's place, saves that with the state, and would bring the dock back there.
    restoreState(blank_, kLayoutVersion);
}

void DockLayout::lay() {
    clear();  // Qt would keep the docks that the saved state does not name
    if (!layouts_.contains(key()) || !restoreState(layouts_[key()].toByteArray(), kLayoutVersion)) return arrange();
    Q_EMIT rearranged();
}

/// The area's first dock stands for all of it so far.
void DockLayout::place(const Area& area, Qt::Orientation way) {
    for (size_t part = 1; part < area.parts.size(); ++part) {
        splitDockWidget(dock(area.parts[part - 1].first()), dock(area.parts[part].first()), way);
        dock(area.parts[part].first())->show();
    }
    for (const Area& part : area.parts) place(part, otherWay(way));
}

void DockLayout::arrange() {
    clear();
    const Area whole = layoutOf(workspace_, traits_);
    addDockWidget(Qt::LeftDockWidgetArea, dock(whole.first()));
    dock(whole.first())->show();
    place(whole, Qt::Horizontal);
    Leaves leaves;
    measure(whole, Qt::Horizontal, size().expandedTo({1000, 600}), leaves);
    QList<QDockWidget*> fronts;
    QList<int> widths;
    QList<int> heights;
    for (const auto& [area, size] : leaves) {
        fronts << dock(area->first());
        widths << size.width();
        heights << size.height();
        for (const QString& name : area->panels.mid(1)) {
            tabifyDockWidget(fronts.back(), dock(name));
            dock(name)->show();
        }
        fronts.back()->raise();
    }
    fitTitles();
    resizeDocks(fronts, widths, Qt::Horizontal);
    resizeDocks(fronts, heights, Qt::Vertical);
    Q_EMIT rearranged();
}

void DockLayout::toggleMaximised(QDockWidget* holder) {
    if (maximised_ != nullptr) return lay();
    savedLayouts();
    maximised_ = holder;
    for (QDockWidget* each : docks_) each->setVisible(each == holder);
    Q_EMIT rearranged();
}

void DockLayout::reveal(const QString& name, bool focus) {
    QDockWidget* holder = dock(name);
    if (maximised_ != nullptr && maximised_ != holder) lay();
    QDockWidget* host = dock(hostIn(workspace_));
    if (holder->isHidden() && dockWidgetArea(holder) == Qt::NoDockWidgetArea) {
        addDockWidget(Qt::RightDockWidgetArea, holder);
        if (!host->isHidden()) tabifyDockWidget(host, holder);
    }
    holder->show();
    holder->raise();
    if (!focus) return;
    lastUsed_ = holder;
    const auto children = holder->widget()->findChildren<QWidget*>();
    const auto first = std::ranges::find_if(children, [](const QWidget* child) {
        const bool isMain = child->inherits("QCustomPlot") || child->inherits("QAbstractScrollArea") ||
                            child->inherits("QAbstractSlider");
        return isMain && (child->focusPolicy() & Qt::TabFocus) != 0 && child->isVisible();
    });
    if (first != children.end()) (*first)->setFocus(Qt::ShortcutFocusReason);
}

bool DockLayout::eventFilter(QObject* watched, QEvent* event) {
    auto* holder = qobject_cast<QDockWidget*>(watched);
    const bool isDoubleClick = event->type() == QEvent::MouseButtonDblClick;
    if (const auto* bar = qobject_cast<QTabBar*>(watched); bar != nullptr && isDoubleClick) {
        const auto named = std::ranges::find(docks_, bar->tabText(bar->currentIndex()), &QWidget::windowTitle);
        holder = named == docks_.end() ? nullptr : *named;
    }
    if (holder != nullptr && isDoubleClick)
        QMetaObject::invokeMethod(this, [=, this] { toggleMaximised(holder); }, Qt::QueuedConnection);
    if (holder != nullptr) return isDoubleClick;
    // What a panel has no use for would go on to its dock, whose tooltip would hide a chart's readout.
    return qobject_cast<QTabBar*>(watched) == nullptr && (event->type() == QEvent::ToolTip || isDoubleClick);
}

void DockLayout::fitTitles() {
    for (QTabBar* bar : findChildren<QTabBar*>(Qt::FindDirectChildrenOnly)) bar->installEventFilter(this);
    // A tab already names its dock, and can be dragged, so a title bar under it would only take room.
    for (QDockWidget* holder : docks_) {
        const bool hasTab =
            !holder->isFloating() &&
            std::ranges::any_of(tabifiedDockWidgets(holder), [](const QWidget* each) { return !each->isHidden(); });
        QWidget* blank = holder->titleBarWidget();
        if (hasTab == (blank != nullptr)) continue;
        holder->setTitleBarWidget(hasTab ? new QWidget(holder) : nullptr);
        delete blank;
    }
}

}  // namespace genscope::ui
