#pragma once

#include <QMainWindow>

#include "ui/state/insides.h"
#include "ui/widgets/banner.h"

namespace genscope::ui {

class Docks;
class FileCommands;

/// Every action, defined once for its menu, the toolbar and its shortcut.
class Commands : public QObject {
    Q_OBJECT

public:
    /// Those that the code refers to after it has made them.
    struct Actions {
        QAction *open, *debugScript, *addEmbeddings, *exportTrace, *options, *dark;
        QAction *step, *stepIn, *run, *pause, *cancel, *reset, *back, *whatIf, *breakpoints, *firstLesson;
    };

    Commands(Insides& insides, FileCommands& files, Banner& banner, QMainWindow* window);

    const Actions& actions() const { return actions_; }
    void addViewMenu(Docks& docks);

private:
    using Condition = std::function<bool()>;

    /// `name` is for the tests, and for tools that drive a window.
    QAction* add(QMenu* menu, const char* name, const QString& text, const QList<QKeySequence>& keys,
                 const std::function<void()>& effect, const Condition& when = {});
    void addFileMenu();
    void addEditMenu();
    void addRunMenu();
    void addNotesTo(QMenu* menu);
    void addWorkspacesTo(QMenu* menu);
    void addLessonsMenu();
    void addToolBar();
    void update();
    /// It is withdrawn when another trace comes on view.
    void offerForThisTrace(const QString& text, const std::vector<Banner::Button>& buttons = {});
    void tellOfReruns();
    void offerPrefixWorkspace();

    Insides& insides_;
    Debugger& debugger_;
    FileCommands& files_;
    Banner& banner_;
    QMainWindow* window_;
    Docks* docks_ = nullptr;
    Actions actions_{};
    Path offersTrace_;
    Path prefixOfferedFor_;
    std::vector<std::pair<QAction*, Condition>> conditions_;
};

}  // namespace genscope::ui
