#include "ui/window/commands.h"

#include <QActionGroup>
#include <QDockWidget>
#include <QLayout>
#include <QMenuBar>
#include <QMessageBox>
#include <QSettings>
#include <QToolBar>

#include "core/io/model_folder.h"
#include "core/session/prefix.h"
#include "core/session/verdict.h"
#include "ui/state/lessons.h"
#include "ui/widgets/text.h"
#include "ui/widgets/theme.h"
#include "ui/window/docks.h"
#include "ui/window/file_commands.h"
#include "ui/window/manual.h"
#include "ui/window/options_dialog.h"
#include "ui/window/palette.h"
#include "ui/window/set_up_bar.h"
#include "ui/window/step_dialogs.h"
#include "ui/window/what_if.h"

namespace genscope::ui {

Commands::Commands(Insides& insides, FileCommands& files, Banner& banner, QMainWindow* window)
    : QObject(window),
      insides_(insides),
      debugger_(insides.debugger()),
      files_(files),
      banner_(banner),
      window_(window) {
    addFileMenu();
    addEditMenu();
    addRunMenu();
    addLessonsMenu();
    addToolBar();
    tellOfReruns();
    connect(&debugger_, &Debugger::changed, this, &Commands::update);
    connect(&debugger_.document(), &Document::momentChanged, this, &Commands::update);
    connect(&debugger_.document(), &Document::momentChanged, this, &Commands::offerPrefixWorkspace);
    update();
}

QAction* Commands::add(QMenu* menu, const char* name, const QString& text, const QList<QKeySequence>& keys,
                       const std::function<void()>& effect, const Condition& when) {
    auto* action = new QAction(text, this);
    action->setObjectName(name);
    action->setShortcuts(keys);
    action->setShortcutContext(Qt::ApplicationShortcut);
    connect(action, &QAction::triggered, this, effect);
    menu->addAction(action);
    if (when) conditions_.emplace_back(action, when);
    return action;
}

void Commands::update() {
    for (const auto& [action, when] : conditions_) action->setEnabled(when());
    actions_.breakpoints->setIconText(debugger_.stepper().breakpoints() == Breakpoints() ? tr("Breakpoints")
                                                                                         : tr("Breakpoints ●"));
    actions_.reset->setText(debugger_.isScript() ? tr("Res&tart") : tr("Rese&t"));
    actions_.reset->setIconText(actions_.reset->text().remove('&'));
    const TraceReader* trace = debugger_.document().trace();
    if (offersTrace_.empty() || trace->path() == offersTrace_) return;
    offersTrace_.clear();
    banner_.dismissOffer();
}

void Commands::offerForThisTrace(const QString& text, const std::vector<Banner::Button>& buttons) {
    offersTrace_ = debugger_.document().trace()->path();
    banner_.showOffer(text, buttons);
}

/// Once for each trace, when the user's own embeddings have been fed.
void Commands::offerPrefixWorkspace() {
    const Moment& moment = debugger_.document().moment();
    const bool isNews =
        debugger_.hasUnsavedSteps() && debugger_.isLive() && moment.record && moment.trace->path() != prefixOfferedFor_;
    if (!isNews || !banner_.message().isEmpty() || !lastFeedOfEmbeddings(*moment.trace, moment.step(), moment.row))
        return;
    prefixOfferedFor_ = moment.trace->path();
    if (docks_->workspace() != Workspace::Generate) return;
    offerForThisTrace(tr("The embeddings have been fed. The Prefix workspace shows which heads read them, and how far "
                         "they moved each token."),
                      {{tr("Show What the Prefix Did"), [this] { docks_->switchTo(Workspace::Prefix); }}});
}

void Commands::tellOfReruns() {
    const RerunWatch* watch = &debugger_.rerunWatch();
    connect(watch, &RerunWatch::vanished, this, [this](const QString& name, bool isKept) {
        const QString earlier =
            isKept ? tr("This is a copy of the earlier run.") : tr("The earlier run could not be kept.");
        offerForThisTrace(
            tr("%1 has been removed, or is being recorded again. %2 A new run opens here once it has a step.")
                .arg(name, earlier));
    });
    connect(watch, &RerunWatch::reopened, this, [this](const QString& name, const QString& earlier) {
        const QString text = tr("%1 has been replaced, and this is the new run.").arg(name);
        if (earlier.isEmpty()) return offerForThisTrace(text);
        offerForThisTrace(text, {{tr("Compare with the Earlier Run"), [this] { docks_->reveal("compare"); }}});
    });
}

void Commands::addFileMenu() {
    QMenu* menu = window_->menuBar()->addMenu(tr("&File"));
    const auto addList = [&](const QString& title, const char* name, void (FileCommands::*fill)(QMenu*)) {
        QMenu* list = menu->addMenu(title);
        list->setObjectName(name);
        connect(list, &QMenu::aboutToShow, this, [=, this] { std::invoke(fill, files_, list); });
    };
    const Condition goesOn = [this] { return debugger_.canGoOn(); };
    const Condition hasSteps = [this] { return debugger_.document().stepCount() > 0; };
    actions_.open = add(menu, "open", tr("&Open…"), {QKeySequence::Open}, [this] { files_.askForAnyFile(); });
    actions_.debugScript =
        add(menu, "debugScript", tr("&Debug a Script…"), {Qt::CTRL | Qt::Key_P}, [this] { files_.askForScript(); });
    add(menu, "openModel", tr("Open &Model Folder…"), {Qt::CTRL | Qt::Key_M}, [this] { files_.askForModel(); });
    add(menu, "openTrace", tr("Open &Trace…"), {Qt::CTRL | Qt::Key_T}, [this] { files_.askForTrace(); });
    add(menu, "openOnHost", tr("Open on a &Host…"), {Qt::CTRL | Qt::Key_H}, [this] { files_.askForHost(); });
    addList(tr("Models on This Ma&chine"), "cachedModels", &FileCommands::fillCachedModels);
    addList(tr("&Recent"), "recent", &FileCommands::fillRecent);
    addList(tr("Earlier &Sessions"), "earlierSessions", &FileCommands::fillEarlierSessions);
    menu->addSeparator();
    actions_.addEmbeddings = add(
        menu, "addEmbeddings", tr("Add &Embeddings…"), {Qt::CTRL | Qt::Key_E}, [this] { files_.askForEmbeddings(); },
        goesOn);
    const Condition isDemo = [this] {
        return debugger_.canGoOn() && !debugger_.isOutsideEngine() &&
               debugger_.document().trace()->model().path.empty();
    };
    add(
        menu, "addSea", tr("Add the Demo's \"Sea\" Prompt (1 Row)"), {},
        [this] { debugger_.addEmbeddings(demoModelFolder() / "sea.npy"); }, isDemo);
    add(
        menu, "addSpace", tr("Add the Demo's \"Space\" Prompt (8 Rows)"), {},
        [this] { debugger_.addEmbeddings(demoModelFolder() / "space.npy"); }, isDemo);
    menu->addSeparator();
    actions_.exportTrace =
        add(menu, "export", tr("E&xport…"), {QKeySequence::Save}, [this] { files_.askToExport(); }, hasSteps);
    add(
        menu, "copyReport", tr("Copy &Bug Report"), {Qt::CTRL | Qt::SHIFT | Qt::Key_C}, [this] { files_.copyReport(); },
        hasSteps);
    menu->addSeparator();
    add(menu, "quit", tr("&Quit"), {Qt::CTRL | Qt::Key_Q}, [this] { window_->close(); });
}

void Commands::addEditMenu() {
    QMenu* menu = window_->menuBar()->addMenu(tr("&Edit"));
    QAction* undo = debugger_.inputs().undoStack().createUndoAction(this);
    QAction* redo = debugger_.inputs().undoStack().createRedoAction(this);
    undo->setShortcut(QKeySequence::Undo);
    redo->setShortcuts({Qt::CTRL | Qt::SHIFT | Qt::Key_Z, Qt::CTRL | Qt::Key_Y});
    menu->addActions({undo, redo});
    menu->addSeparator();
    add(menu, "type", tr("&Type Input"), {Qt::CTRL | Qt::Key_L}, [this] { docks_->startTyping(); });
    add(menu, "find", tr("&Find in the Text"), {QKeySequence::Find}, [this] { docks_->startSearch(); });
    addNotesTo(menu);
    actions_.options = add(
        menu, "options", tr("&Options…"), {Qt::CTRL | Qt::Key_Comma},
        [this] {
            OptionsDialog dialog(debugger_.loadOptions(), debugger_.runOptions(), window_,
                                 debugger_.target()             ? debugger_.target()->info().settings.string()
                                 : debugger_.host()->isRemote() ? ""
                                                                : debugger_.document().trace()->model().path);
            dialog.offerSharding(!debugger_.isOutsideEngine());
            if (dialog.exec() == QDialog::Accepted) debugger_.configure(dialog.load(), dialog.run());
        },
        [this] { return debugger_.canGoOn(); });
}

void Commands::addNotesTo(QMenu* menu) {
    Document& document = debugger_.document();
    const Condition hasStep = [&document] { return document.moment().all().record != nullptr; };
    const auto notes = [&document] { return document.moment().all().notes; };
    menu->addSeparator();
    add(
        menu, "bookmark", tr("&Bookmark This Step"), {Qt::CTRL | Qt::Key_B},
        [=, this] {
            const int64_t step = debugger_.place().step;
            // A note is not lost to one key: it is shown, to be emptied first.
            if (notes()->contains(step) && !notes()->at(step).empty()) return askForNote(debugger_, window_);
            debugger_.attach(step, Attached::of(Note{.step = step, .isRemoved = notes()->contains(step)}));
        },
        hasStep);
    add(
        menu, "note", tr("&Note on This Step…"), {Qt::CTRL | Qt::Key_N}, [this] { askForNote(debugger_, window_); },
        hasStep);
    add(
        menu, "nextBookmark", tr("Ne&xt Bookmark"), {Qt::CTRL | Qt::SHIFT | Qt::Key_B},
        [=, &document] {
            const auto later = notes()->upper_bound(document.selection().step());
            document.selectStep((later == notes()->end() ? notes()->begin() : later)->first);
        },
        [notes] { return !notes()->empty(); });
    menu->addSeparator();
}

void Commands::addRunMenu() {
    QMenu* menu = window_->menuBar()->addMenu(tr("&Run"));
    Document& document = debugger_.document();
    const auto step = [&document] { return document.selection().step(); };
    const Condition hasLater = [&document, step] { return step() < document.stepCount() - 1; };
    const Condition advances = [=, this] { return !debugger_.isRunning() && (debugger_.canGoOn() || hasLater()); };
    const Condition hasEarlier = [step] { return step() >= 0; };
    actions_.step = add(menu, "step", tr("&Step"), {Qt::Key_F10}, [this] { debugger_.stepper().step(); }, advances);
    actions_.stepIn = add(
        menu, "stepIn", tr("Step I&n"), {Qt::Key_F11}, [this] { insides_.stepIn(); },
        [=, this] { return step() >= 0 || debugger_.canGoOn(); });
    add(menu, "stepOut", tr("Step &Out"), {Qt::SHIFT | Qt::Key_F11}, [this] { insides_.stepOut(); });
    actions_.run = add(menu, "run", tr("&Run"), {Qt::Key_F5}, [this] { debugger_.stepper().run(); }, advances);
    actions_.pause = add(
        menu, "pause", tr("&Pause"), {Qt::Key_F6}, [this] { debugger_.stepper().pause(); },
        [this] { return debugger_.isRunning(); });
    actions_.cancel = add(
        menu, "cancel", tr("&Cancel"), {Qt::Key_Escape}, [this] { debugger_.cancel(); },
        [this] { return !debugger_.isIdle(); });
    actions_.reset = add(
        menu, "reset", tr("Rese&t"), {Qt::CTRL | Qt::Key_R}, [this] { debugger_.reset(); },
        [this] { return debugger_.canReset(); });
    menu->addSeparator();
    actions_.back = add(
        menu, "back", tr("&Back"), {Qt::SHIFT | Qt::Key_F10, Qt::ALT | Qt::Key_Left},
        [&document, step] { document.selectStep(step() - 1); }, hasEarlier);
    add(
        menu, "forward", tr("&Forward"), {Qt::ALT | Qt::Key_Right},
        [&document, step] { document.selectStep(step() + 1); }, hasLater);
    add(
        menu, "first", tr("F&irst Step"), {Qt::ALT | Qt::Key_Home}, [&document] { document.selectStep(0); },
        hasEarlier);
    add(
        menu, "last", tr("&Last Step"), {Qt::ALT | Qt::Key_End},
        [&document] { document.selectStep(document.stepCount()); }, hasLater);
    add(
        menu, "nextFinding", tr("Next Fin&ding"), {Qt::Key_F8},
        [&document, step] {
            const auto verdict = document.moment().all().verdict;
            const auto later = std::ranges::find_if(verdict->findings, [&](const Finding& finding) {
                return finding.step > step() && finding.follows.empty() && !isAllowed(finding, document.allowed());
            });
            document.select(later != verdict->findings.end() ? *later : verdict->findings.front());
        },
        [&document] { return !document.moment().all().verdict->findings.empty(); });
    add(
        menu, "branch", tr("Contin&ue from This Step"), {Qt::CTRL | Qt::Key_G},
        [this] { debugger_.stepper().branchHere(); }, [this] { return !debugger_.isRunning() && debugger_.canGoOn(); });
    menu->addSeparator();
    actions_.whatIf = add(
        menu, "whatIf", tr("&What If…"), {Qt::CTRL | Qt::Key_I}, [this] { askWhatIf(insides_, window_); },
        [this] { return debugger_.canGoOn(); });
    QMenu* edits = menu->addMenu(tr("C&hange a Step"));
    for (const Edit::Kind& kind : Edit::kinds()) {
        add(
            edits, kind.name, kind.help + QString("…"), {}, [this, &kind] { askWhatIf(insides_, window_, kind.name); },
            [this] { return debugger_.canGoOn(); });
    }
    actions_.breakpoints =
        add(menu, "breakpoints", tr("Brea&kpoints…"), {Qt::Key_F9}, [this] { askForBreakpoints(debugger_, window_); });
}

void Commands::addLessonsMenu() {
    QMenu* menu = window_->menuBar()->addMenu(tr("&Lessons"));
    std::map<std::string_view, QMenu*> groups;
    for (const Lesson& lesson : allLessons()) {
        const auto explain = [this, &lesson] {
            offerForThisTrace(lesson.text, {{tr("Broken"), [this] { debugger_.showBranch(1); }, false},
                                            {tr("Fixed"), [this] { debugger_.showBranch(0); }, false},
                                            {tr("Compare"), [this] { docks_->reveal("compare"); }, false}});
        };
        QMenu*& group = groups[groupOf(lesson)];
        if (group == nullptr) group = menu->addMenu(groupOf(lesson));
        group->setToolTipsVisible(true);
        QAction* action =
            add(group, lesson.fault, lesson.title, {}, [=, this, &lesson] { openLesson(debugger_, lesson, explain); });
        action->setToolTip(toolTipOf(faultNamed(lesson.fault).whatGoesWrong));
        if (actions_.firstLesson == nullptr) actions_.firstLesson = action;
    }
    add(menu->addMenu(tr("Ser&vers")), "stale-state-slot", serverLesson().title, {}, [this] {
        debugger_.openTrace(serverLesson().trace);
        debugger_.enqueue([this, lesson = serverLesson()] {
            const TraceReader* trace = debugger_.document().trace();
            if (trace == nullptr || trace->path() != std::filesystem::absolute(lesson.trace)) return;
            offerForThisTrace(lesson.text);
        });
    });
}

void Commands::addWorkspacesTo(QMenu* menu) {
    auto* corner = new QToolBar;
    auto* group = new QActionGroup(this);
    corner->setObjectName("workspaces");
    corner->layout()->setContentsMargins(0, 0, 0, 0);
    menu->addSection(tr("Workspaces"));
    for (size_t index = 0; index < kWorkspaceNames.size(); ++index) {
        const QString name = kWorkspaceNames.at(index);
        const auto workspace = static_cast<Workspace>(index);
        QAction* action = add(menu, qPrintable(name.toLower() + "Workspace"), tr("%1 Workspace").arg(name),
                              {Qt::CTRL | static_cast<Qt::Key>(Qt::Key_F1 + static_cast<int>(index))}, [=, this] {
                                  docks_->switchTo(workspace);
                                  if (workspace == Workspace::Prefix && offersTrace_ == prefixOfferedFor_)
                                      banner_.dismissOffer();
                              });
        action->setIconText(name);
        action->setCheckable(true);
        corner->addAction(group->addAction(action));
    }
    menu->addSeparator();
    QAction* maximise = add(menu, "maximise", tr("&Maximise the Panel"), {Qt::CTRL | Qt::SHIFT | Qt::Key_M},
                            [this] { docks_->toggleMaximised(docks_->current()); });
    maximise->setCheckable(true);
    maximise->setIconText(tr("Maximise"));
    maximise->setToolTip(
        tr("Give the whole window to the panel that you used last, or bring the others back (Ctrl+Shift+M)"));
    corner->addSeparator();
    corner->addAction(maximise);
    window_->menuBar()->setCornerWidget(corner);
    const auto follow = [=, this] {
        group->actions().at(static_cast<int>(docks_->workspace()))->setChecked(true);
        maximise->setChecked(docks_->maximised() != nullptr);
    };
    connect(docks_, &DockLayout::rearranged, this, follow);
    follow();
}

void Commands::addViewMenu(Docks& docks) {
    docks_ = &docks;
    QMenu* menu = window_->menuBar()->addMenu(tr("&View"));
    add(menu, "palette", tr("&Commands…"), {Qt::CTRL | Qt::SHIFT | Qt::Key_P}, [this] { askForCommand(window_); });
    addWorkspacesTo(menu);
    QMenu* panels = menu->addMenu(tr("&Panels"));
    int number = 0;
    for (const QDockWidget* dock : docks.all()) {
        const QString name = dock->widget()->objectName();
        const auto key = static_cast<Qt::Key>(Qt::Key_0 + (number + 1) % 10);
        const QKeySequence keys = number < 10   ? QKeySequence(Qt::CTRL | key)
                                  : number < 20 ? QKeySequence(Qt::ALT | key)
                                                : QKeySequence();
        add(panels, qPrintable(name + "View"), dock->windowTitle(), {keys},
            [&docks, name] { docks.reveal(name, true); });
        ++number;
    }
    menu->addSeparator();
    Document& document = debugger_.document();
    const auto addMove = [&](const char* name, const QString& text, QKeyCombination key, int64_t Moment::* field,
                             void (Selection::*set)(int64_t), int by) {
        add(menu, name, text, {key},
            [=, &document] { (document.selection().*set)(std::max<int64_t>(document.moment().*field + by, 0)); });
    };
    addMove("nextLayer", tr("Next Layer"), Qt::ALT | Qt::Key_Down, &Moment::layer, &Selection::setLayer, 1);
    addMove("previousLayer", tr("Previous Layer"), Qt::ALT | Qt::Key_Up, &Moment::layer, &Selection::setLayer, -1);
    addMove("nextHead", tr("Next Head"), Qt::ALT | Qt::Key_BracketRight, &Moment::head, &Selection::setHead, 1);
    addMove("previousHead", tr("Previous Head"), Qt::ALT | Qt::Key_BracketLeft, &Moment::head, &Selection::setHead, -1);
    addMove("nextRow", tr("Next Row"), Qt::ALT | Qt::Key_PageDown, &Moment::row, &Selection::setRow, 1);
    addMove("previousRow", tr("Previous Row"), Qt::ALT | Qt::Key_PageUp, &Moment::row, &Selection::setRow, -1);
    menu->addSeparator();
    actions_.dark = add(menu, "dark", tr("&Dark Theme"), {Qt::CTRL | Qt::Key_D}, [this] {
        QSettings().setValue("dark", actions_.dark->isChecked());
        theme::apply(actions_.dark->isChecked() ? theme::Mode::Dark : theme::Mode::Light);
    });
    actions_.dark->setCheckable(true);
    actions_.dark->setChecked(theme::isDark());
    add(menu, "arrange", tr("Reset &Layout"), {}, [&docks] { docks.arrange(); });

    QMenu* help = window_->menuBar()->addMenu(tr("&Help"));
    add(help, "manual", tr("&Manual and Search"), {Qt::Key_F1}, [this] { showManual("README.md", window_); });
    add(help, "helpWithScripts", tr("&Debugging Your Own Program"), {},
        [this] { showManual("docs/scripts.md", window_); });
    add(help, "helpWithRecording", tr("&Recording a Run Elsewhere"), {},
        [this] { showManual("docs/recorder.md", window_); });
    help->addSeparator();
    add(help, "about", tr("&About genscope"), {}, [this] {
        QMessageBox::about(window_, tr("About genscope"),
                           tr("<b>genscope %1</b><p>A debugger for LLM generation, one forward call at a "
                              "time.</p><p>Free software under the GNU GPL, "
                              "version 3 or later. Built on Qt, QCustomPlot and LibTorch.</p>")
                               .arg(GENSCOPE_VERSION));
    });
}

void Commands::addToolBar() {
    QToolBar* bar = window_->addToolBar(tr("Toolbar"));
    bar->setMovable(false);
    bar->toggleViewAction()->setVisible(false);
    bar->setIconSize({16, 16});
    bar->setToolButtonStyle(Qt::ToolButtonTextBesideIcon);
    const auto put = [&](QAction* action, theme::Glyph glyph, const QString& help) {
        action->setIcon(theme::icon(glyph));
        action->setIconText(action->text().remove('&').remove("…"));
        action->setToolTip(help + " (" + action->shortcut().toString(QKeySequence::NativeText) + ")");
        bar->addAction(action);
    };
    using enum theme::Glyph;
    put(actions_.open, Open, tr("Open a script, a trace, an embedding file, or any file of a model"));
    bar->addSeparator();
    put(actions_.back, Back, tr("Look at the previous step"));
    put(actions_.step, Step, tr("Run one forward call. At an earlier step, a changed input or fault starts a branch"));
    put(actions_.stepIn, StepIn,
        tr("Go inside the step: to the selected layer, its parts and their operations. Shift+F11 steps out"));
    put(actions_.run, Run, tr("Step until the sequence ends, a step fails or a breakpoint is hit"));
    put(actions_.pause, Pause, tr("Stop after this step"));
    put(actions_.reset, Reset, tr("Start over with the same input, or run the current version of the script"));
    bar->addSeparator();
    bar->addWidget(new SetUpBar(debugger_));
    put(actions_.options, Options, tr("Set the dtype, sharding, prefill chunks and sampling"));
    bar->addSeparator();
    bar->addActions({actions_.whatIf, actions_.breakpoints});
    actions_.whatIf->setToolTip(tr("Change the next step by hand, on a new branch (Ctrl+I)"));
    actions_.breakpoints->setToolTip(tr("When Run should stop (F9)"));
    bar->addSeparator();
    put(actions_.exportTrace, Export, tr("Write the trace, or a bug report, as one file"));
}

}  // namespace genscope::ui
