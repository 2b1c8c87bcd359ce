#pragma once

#include <QMainWindow>

#include "ui/state/debugger.h"

namespace genscope::ui {

class Banner;
class Docks;
class FileCommands;

/// Every action, defined once for its menu, the toolbar and its shortcut.
class Commands : public QObject {
    Q_OBJECT

public:
    Commands(Debugger& debugger, FileCommands& files, Banner& banner, QMainWindow* window);

    QAction* addEmbeddings() const { return named("addEmbeddings"); }
    void addViewMenu(Docks& docks);

private:
    using Condition = std::function<bool()>;

    QAction* add(QMenu* menu, const char* name, const QString& text, const QList<QKeySequence>& keys,
                 const std::function<void()>& effect, const Condition& when = {});
    QAction* named(const char* name) const { return findChild<QAction*>(name); }
    void addFileMenu();
    void addEditMenu();
    void addRunMenu();
    void addLessonsMenu();
    void addToolBar();
    void update();

    Debugger& debugger_;
    FileCommands& files_;
    Banner& banner_;
    QMainWindow* window_;
    Path lessonTrace_;
    std::vector<std::pair<QAction*, Condition>> conditions_;
};

}  // namespace genscope::ui
