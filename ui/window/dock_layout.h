#pragma once

#include <QMainWindow>
#include <QVariantMap>

#include "ui/window/workspaces.h"

namespace genscope::ui {

/// Docks that the user can move, stack, close or maximise. Each workspace remembers how they were left.
class DockLayout : public QMainWindow {
    Q_OBJECT

public:
    DockLayout();
    ~DockLayout() override;

    const QList<QDockWidget*>& all() const { return docks_; }
    Workspace workspace() const { return workspace_; }
    const Traits& traits() const { return traits_; }
    void switchTo(Workspace workspace, const Traits& traits);
    void switchTo(Workspace workspace) { switchTo(workspace, traits_); }
    /// Puts every dock where this workspace has it at first.
    void arrange();

    /// Brings a panel to the front, and gives it the keyboard if asked.
    void reveal(const QString& name, bool focus = false);
    bool isInWorkspace(const QString& name) const;
    /// Gives the whole window to one panel, or brings the others back.
    void toggleMaximised(QDockWidget* holder);
    /// The one that has the keyboard, or was clicked last.
    QDockWidget* current() const;
    QDockWidget* maximised() const { return maximised_; }

    QVariantMap savedLayouts();
    /// For when the window is first shown.
    void restore(const QVariantMap& layouts);

Q_SIGNALS:
    void rearranged();

protected:
    QDockWidget* addDock(const QString& name, const QString& title, const QString& help, QWidget* panel);
    QDockWidget* dock(const QString& name) const;
    bool eventFilter(QObject* watched, QEvent* event) override;

private:
    static constexpr int kLayoutVersion = 4;

    QString key() const { return kWorkspaceNames.at(static_cast<size_t>(workspace_)) + traits_.key(); }
    void clear();
    void lay();
    void place(const Area& area, Qt::Orientation way);
    void fitTitles();

    QList<QDockWidget*> docks_;
    Workspace workspace_ = Workspace::Generate;
    Traits traits_;
    QByteArray blank_;
    QVariantMap layouts_;  // by workspace and traits
    QDockWidget* maximised_ = nullptr;
    QDockWidget* lastUsed_ = nullptr;
    bool isRestored_ = false;
};

}  // namespace genscope::ui
