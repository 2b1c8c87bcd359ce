#include "ui/window/commands.h"

#include <QDockWidget>
#include <QMenuBar>
#include <QMessageBox>
#include <QSettings>
#include <QToolBar>

#include "core/io/model_folder.h"
#include "ui/state/lessons.h"
#include "ui/widgets/text.h"
#include "ui/widgets/theme.h"
#include "ui/window/docks.h"
#include "ui/window/file_commands.h"
#include "ui/window/manual.h"
#include "ui/window/options_dialog.h"
#include "ui/window/set_up_bar.h"
#include "ui/window/step_dialogs.h"

namespace genscope::ui {

Commands::Commands(Debugger& debugger, FileCommands& files, Banner& banner, QMainWindow* window)
    : QObject(window), debugger_(debugger), files_(files), banner_(banner), window_(window) {
    addFileMenu();
    addEditMenu();
    addRunMenu();
    addLessonsMenu();
    addToolBar();
    tellOfReruns();
    connect(&debugger, &Debugger::changed, this, &Commands::update);
    connect(&debugger.document(), &Document::momentChanged, this, &Commands::update);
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
        offerForThisTrace(text, {{tr("Compare with the Earlier Run"), [this] { docks_->revealCompare(); }}});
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
    addList(tr("Models on This Ma&chine"), "cachedModels", &FileCommands::fillCachedModels);
    addList(tr("&Recent"), "recent", &FileCommands::fillRecent);
    addList(tr("Earlier &Sessions"), "earlierSessions", &FileCommands::fillEarlierSessions);
    menu->addSeparator();
    actions_.addEmbeddings = add(
        menu, "addEmbeddings", tr("Add &Embeddings…"), {Qt::CTRL | Qt::Key_E}, [this] { files_.askForEmbeddings(); },
        goesOn);
    const Condition isDemo = [this] {
        return debugger_.canGoOn() && !debugger_.runsPython() && debugger_.document().trace()->model().path.empty();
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
    actions_.options = add(
        menu, "options", tr("&Options…"), {Qt::CTRL | Qt::Key_Comma},
        [this] {
            OptionsDialog dialog(debugger_.loadOptions(), debugger_.runOptions(), window_,
                                 debugger_.target() ? debugger_.target()->info().model.path
                                                    : debugger_.document().trace()->model().path);
            if (dialog.exec() == QDialog::Accepted) debugger_.configure(dialog.load(), dialog.run());
        },
        [this] { return debugger_.canGoOn(); });
}

void Commands::addRunMenu() {
    QMenu* menu = window_->menuBar()->addMenu(tr("&Run"));
    Document& document = debugger_.document();
    const auto step = [&document] { return document.selection().step(); };
    const Condition hasLater = [&document, step] { return step() < document.stepCount() - 1; };
    const Condition advances = [=, this] { return !debugger_.isRunning() && (debugger_.canGoOn() || hasLater()); };
    const Condition hasEarlier = [step] { return step() >= 0; };
    actions_.step = add(menu, "step", tr("&Step"), {Qt::Key_F10}, [this] { debugger_.stepper().step(); }, advances);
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
        menu, "nextFinding", tr("&Next Finding"), {Qt::Key_F8},
        [&document, step] {
            const auto verdict = document.moment().all().verdict;
            const auto later = std::ranges::find_if(verdict->findings, [&](const Finding& finding) {
                return finding.step > step() && finding.follows.empty();
            });
            document.select(later != verdict->findings.end() ? *later : verdict->findings.front());
        },
        [&document] { return !document.moment().all().verdict->findings.empty(); });
    add(
        menu, "branch", tr("Contin&ue from This Step"), {Qt::CTRL | Qt::Key_G},
        [this] { debugger_.stepper().branchHere(); }, [this] { return !debugger_.isRunning() && debugger_.canGoOn(); });
    menu->addSeparator();
    actions_.whatIf = add(
        menu, "whatIf", tr("&What If…"), {Qt::CTRL | Qt::Key_I}, [this] { askWhatIf(debugger_, window_); },
        [this] { return debugger_.canGoOn(); });
    actions_.breakpoints =
        add(menu, "breakpoints", tr("Brea&kpoints…"), {Qt::Key_F9}, [this] { askForBreakpoints(debugger_, window_); });
}

void Commands::addLessonsMenu() {
    QMenu* menu = window_->menuBar()->addMenu(tr("&Lessons"));
    menu->setToolTipsVisible(true);
    for (const Lesson& lesson : allLessons()) {
        const auto explain = [this, &lesson] {
            offerForThisTrace(lesson.text, {{tr("Broken"), [this] { debugger_.showBranch(1); }, false},
                                            {tr("Fixed"), [this] { debugger_.showBranch(0); }, false},
                                            {tr("Compare"), [this] { docks_->revealCompare(); }, false}});
        };
        QAction* action =
            add(menu, lesson.fault, lesson.title, {}, [=, this, &lesson] { openLesson(debugger_, lesson, explain); });
        action->setToolTip(toolTipOf(faultNamed(lesson.fault).whatGoesWrong));
        if (actions_.firstLesson == nullptr) actions_.firstLesson = action;
    }
    add(menu, "stale-state-slot", serverLesson().title, {}, [this] {
        debugger_.openTrace(serverLesson().trace);
        debugger_.enqueue([this, lesson = serverLesson()] {
            const TraceReader* trace = debugger_.document().trace();
            if (trace == nullptr || trace->path() != std::filesystem::absolute(lesson.trace)) return;
            offerForThisTrace(lesson.text);
        });
    });
}

void Commands::addViewMenu(Docks& docks) {
    docks_ = &docks;
    QMenu* menu = window_->menuBar()->addMenu(tr("&View"));
    int number = 0;
    for (QDockWidget* dock : docks.all()) {
        const QString name = dock->widget()->objectName();
        const auto key = static_cast<Qt::Key>(Qt::Key_0 + (number + 1) % 10);
        const QKeySequence keys = number++ < 10 ? QKeySequence(Qt::CTRL | key) : QKeySequence(Qt::ALT | key);
        add(menu, qPrintable(name + "View"), dock->windowTitle(), {keys}, [dock] { Docks::reveal(dock, true); });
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
    add(help, "manual", tr("&Manual"), {Qt::Key_F1}, [this] { showManual("README.md", window_); });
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
