#include "ui/window/main_window.h"

#include <QCloseEvent>
#include <QMessageBox>
#include <QMimeData>
#include <QProgressBar>
#include <QPushButton>
#include <QScreen>
#include <QScrollArea>
#include <QSettings>
#include <QStatusBar>
#include <QToolButton>
#include <QVBoxLayout>

#include <malloc.h>

#include "core/base/log.h"
#include "core/trace/describe.h"
#include "core/trace/writer_lock.h"
#include "ui/state/session_store.h"
#include "ui/widgets/banner.h"
#include "ui/widgets/text.h"
#include "ui/widgets/theme.h"
#include "ui/window/commands.h"
#include "ui/window/docks.h"
#include "ui/window/file_commands.h"

namespace genscope::ui {
namespace {

std::vector<std::string> pathsIn(const QMimeData& data) {
    std::vector<std::string> paths;
    for (const QUrl& url : data.urls()) {
        if (url.isLocalFile()) paths.push_back(pathOf(url.toLocalFile()));
    }
    return paths;
}

}  // namespace

MainWindow::MainWindow(bool remembers)
    : remembers_(remembers),
      banner_(new Banner),
      files_(new FileCommands(debugger_, this, [this] { return docks_->pictures(); })),
      news_(plainLabel()),
      state_(plainLabel()) {
    // Left to itself, glibc keeps the large arrays that each redraw of a long trace frees.
    mallopt(M_MMAP_THRESHOLD, 1 << 20);
    setAcceptDrops(true);
    setWindowIcon(theme::icon(theme::Glyph::Logo));
    auto* commands = new Commands(insides_, *files_, *banner_, this);
    const Commands::Actions& actions = commands->actions();
    docks_ = new Docks(insides_, actions.addEmbeddings);
    commands->addViewMenu(*docks_);
    auto* centre = new QWidget;
    auto* layout = new QVBoxLayout(centre);
    layout->setContentsMargins(0, 0, 0, 0);
    layout->setSpacing(0);
    layout->addWidget(banner_);
    // On a screen with less room than the panels need, they scroll, so that the window still fits.
    auto* room = new QScrollArea;
    room->setFrameShape(QFrame::NoFrame);
    room->setFocusPolicy(Qt::NoFocus);
    room->setWidgetResizable(true);
    room->setWidget(docks_);
    layout->addWidget(room, 1);
    setCentralWidget(centre);
    addStatusBar(actions.cancel);

    connect(&debugger_, &Debugger::failed, this, &MainWindow::showError);
    connect(docks_, &Docks::failed, this, &MainWindow::showError);
    connect(&debugger_, &Debugger::changed, this, &MainWindow::showTitle);
    connect(&debugger_, &Debugger::changed, this, &MainWindow::showState);
    connect(&debugger_.document(), &Document::momentChanged, this, &MainWindow::showState);
    showTitle();
    if (const auto crashed = remembers_ ? sessions::takeCrashed() : std::nullopt) {
        banner_->showOffer(tr("genscope did not close properly last time. The steps of that session are kept."),
                           {{tr("Reopen It"), [this, crashed] { debugger_.openTrace(*crashed); }}});
    } else if (remembers_ && !QSettings().contains("docks")) {
        const auto trigger = [](QAction* action) { return [action] { action->trigger(); }; };
        banner_->showOffer(
            tr("New here? Step runs one forward call of the built-in model. Each of the Lessons shows a real kind of "
               "bug being caught. To find one of your own, drop its script here."),
            {{tr("Run the Demo"), trigger(actions.run)},
             {tr("Show Me a Bug"), trigger(actions.firstLesson)},
             {tr("Debug My Script"), trigger(actions.debugScript)}});
    }
    // Either offer is out of date once the user has opened something.
    connect(&debugger_, &Debugger::opened, banner_, &Banner::dismissOffer, Qt::SingleShotConnection);
    // A picture or a test has no screen to fit.
    const QSize usual(1366, 740);
    resize(remembers_ ? usual.boundedTo(screen()->availableSize() * 0.95) : usual);
    if (remembers_) restoreGeometry(QSettings().value("geometry").toByteArray());
}

MainWindow::~MainWindow() {
    // The panels listen to the debugger, so they go first.
    while (!children().isEmpty()) delete children().back();
}

void MainWindow::addStatusBar(QAction* cancelAction) {
    auto* progress = new QProgressBar;
    auto* cancel = new QToolButton;
    auto* delay = new QTimer(this);
    progress->setFixedSize(180, 14);
    progress->setTextVisible(false);
    cancel->setDefaultAction(cancelAction);
    cancel->setAutoRaise(true);
    cancel->setMaximumHeight(fontMetrics().height() + 2);
    news_->setObjectName("news");
    news_->setSizePolicy(QSizePolicy::Ignored, QSizePolicy::Preferred);
    statusBar()->addWidget(news_, 1);
    for (QWidget* widget : std::initializer_list<QWidget*>{progress, cancel}) {
        statusBar()->addPermanentWidget(widget);
        widget->hide();
    }
    state_->setObjectName("liveState");
    statusBar()->addPermanentWidget(state_);
    // Most jobs end before anyone could read about them.
    constexpr int kMillisecondsUnseen = 150;
    delay->setSingleShot(true);
    const Worker* worker = &debugger_.worker();
    connect(worker, &Worker::started, progress, [=, this](const QString& what) {
        progress->setRange(0, 0);
        progress->setAccessibleName(what + "…");
        delay->start(kMillisecondsUnseen);
        if (debugger_.isRunning()) news_->clear();
    });
    connect(delay, &QTimer::timeout, progress, [=, this] {
        news_->setText(progress->accessibleName());
        progress->show();
        cancel->show();
    });
    connect(worker, &Worker::progressed, progress, [=, this](double share) {
        progress->setRange(0, debugger_.isRunning() ? 0 : 100);
        progress->setValue(static_cast<int>(100 * share));
    });
    connect(worker, &Worker::finished, progress, [=, this] {
        if (worker->isBusy()) return;
        delay->stop();
        progress->hide();
        cancel->hide();
        // What one job has announced outlasts the progress of those that follow it at once.
        const QString announced = std::exchange(latestNews_, {});
        if (news_->text().endsWith("…")) news_->setText(announced);
    });
    const auto announce = [this](const QString& news) {
        news_->setText(latestNews_ = news);
        if (!news.isEmpty()) log::debug(news.toStdString());
        banner_->dismissError();
    };
    connect(&debugger_, &Debugger::announced, news_, announce);
    connect(files_, &FileCommands::announced, news_, announce);
    connect(&debugger_, &Debugger::opened, banner_, &Banner::dismissError);
    news_->setText(tr("Drop a script, a model's folder, an embedding file or a trace anywhere on the window."));
}

void MainWindow::showError(const QString& message) {
    log::warn(message.toStdString());
    banner_->showError(message);
}

void MainWindow::showState() {
    const Document& document = debugger_.document();
    const QString script =
        debugger_.place().branch != 0
            ? tr("● On a branch, which genscope runs. The script's own run is \"main\", in the timeline")
        : debugger_.hasScriptEnded() ? tr("The script has ended")
        : debugger_.isIdle()         ? tr("● The script is paused")
                                     : tr("● The script is live");
    const Verdict& verdict = *document.moment().all().runVerdict;
    const bool isOpen = verdict.complete == false;
    const bool isWritten = isOpen && !debugger_.isLive() && lastWriterOf(document.trace()->path()).isRunning;
    const bool isIncomplete = isOpen && !isWritten && (!debugger_.isLive() || debugger_.hasScriptEnded());
    state_->setText(isIncomplete           ? tr("⚠ Incomplete: part of the run was not checked")
                    : debugger_.isScript() ? script
                    : debugger_.isLive()   ? tr("● The model is live")
                    : isWritten            ? tr("● Live: another program is writing this trace")
                                           : QString());
    QStringList reasons;
    for (const std::string& line : describeLost(verdict)) reasons << shown(line);
    state_->setToolTip(isIncomplete ? toolTipOf(reasons.join('\n')) : QString());
}

void MainWindow::showTitle() {
    const TraceReader* trace = debugger_.document().trace();
    QString title = trace == nullptr ? QString() : shown(trace->model().name);
    if (trace != nullptr && !debugger_.isLive()) title = shown(trace->path().filename().string()) + " (" + title + ")";
    if (trace != nullptr && debugger_.isLive() && debugger_.isScript()) {
        const QString script = shown(debugger_.target()->info().model.name);
        title = trace->model().layers.empty() ? script : script + " (" + title + ")";
    }
    if (trace != nullptr && debugger_.host()->isRemote())
        title = tr("%1 on %2").arg(title, shown(debugger_.host()->name()));
    setWindowTitle(title.replace("[*]", "[*][*]") + (title.isEmpty() ? "genscope[*]" : "[*] – genscope"));
    setWindowModified(debugger_.hasUnsavedSteps());
}

bool MainWindow::isSettled() {
    return debugger_.isIdle() && debugger_.document().isSettled() && docks_->isSettled();
}

void MainWindow::showEvent(QShowEvent* event) {
    QMainWindow::showEvent(event);
    if (std::exchange(arranged_, true)) return;
    docks_->restore(remembers_ ? QSettings().value("docks").toMap() : QVariantMap());
}

void MainWindow::dragEnterEvent(QDragEnterEvent* event) {
    if (pathsIn(*event->mimeData()).empty()) return;
    event->setDropAction(Qt::CopyAction);
    event->accept();
}

void MainWindow::dropEvent(QDropEvent* event) {
    // Never a move: a file manager would then delete the file.
    event->setDropAction(Qt::CopyAction);
    event->accept();
    debugger_.open(pathsIn(*event->mimeData()));
}

bool MainWindow::mayDropTrace() {
    if (!debugger_.hasUnsavedSteps()) return true;
    QMessageBox question(QMessageBox::Question, tr("Close genscope"), tr("This trace has not been exported."),
                         QMessageBox::Cancel | QMessageBox::Close, this);
    question.setInformativeText(tr("It stays under File ▸ Earlier Sessions only until twenty newer ones replace it."));
    const QPushButton* save = question.addButton(tr("&Export…"), QMessageBox::AcceptRole);
    question.exec();
    if (question.clickedButton() == save) files_->askToExport([this] { close(); });
    return question.standardButton(question.clickedButton()) == QMessageBox::Close;
}

void MainWindow::closeEvent(QCloseEvent* event) {
    debugger_.stepper().pause();
    event->setAccepted(mayDropTrace());
    if (!event->isAccepted()) return;
    debugger_.cancel();
    if (!remembers_) return;
    QSettings().setValue("geometry", saveGeometry());
    QSettings().setValue("docks", docks_->savedLayouts());
}

}  // namespace genscope::ui
