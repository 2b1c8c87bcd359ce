#pragma once

#include "ui/state/insides.h"
#include "ui/window/dock_layout.h"

namespace genscope::ui {

/// The panels, and what brings each one and each workspace to the front.
class Docks : public DockLayout {
    Q_OBJECT

public:
    Docks(Insides& insides, QAction* addEmbeddings);

    void startTyping();
    void startSearch();
    bool isSettled() const;

    /// The four views as PNG files, for a report.
    std::vector<std::pair<std::string, std::string>> pictures() const;

Q_SIGNALS:
    void failed(const QString& message);

private:
    template <typename Widget>
    Widget* add(const QString& name, const QString& title, const QString& help, Widget* panel);
    void addPanels(Insides& insides, QAction* addEmbeddings);
    void wireCompare();
    void followMoment();
    void showFinding(const Finding& finding);
    /// Goes to a workspace, and `leave` comes back.
    void visit(Workspace other);
    void leave(Workspace other);

    Insides& insides_;
    Debugger& debugger_;
    std::optional<Workspace> cameFrom_;
};

}  // namespace genscope::ui
