#include <QApplication>
#include <QBuffer>
#include <QCommandLineParser>
#include <QSettings>
#include <csignal>
#include <cstdio>

#include "core/base/scratch.h"
#include "core/base/strings.h"
#include "core/io/outputs.h"
#include "ui/state/qt_strings.h"
#include "ui/state/session_store.h"
#include "ui/widgets/theme.h"
#include "ui/window/file_commands.h"
#include "ui/window/main_window.h"

namespace genscope::ui {
namespace {

constexpr int kBadInput = 2;

int complain(const QString& message) {
    std::fprintf(stderr, "error: %s\n", printable(message.toStdString()).c_str());
    return kBadInput;
}

/// Selects the step, after running a live model as far as that.
void goToStep(Debugger& debugger, int64_t step) {
    debugger.enqueue([&debugger, step] {
        Document& document = debugger.document();
        if (debugger.isLive() && !debugger.hasScriptEnded() && document.stepCount() <= step) {
            debugger.stepper().step();
            return goToStep(debugger, step);
        }
        if (step >= document.stepCount())
            throw InputError("--step", "the trace has only " + countOf(document.stepCount(), "step"));
        document.selectStep(step);
    });
}

int takeScreenshot(MainWindow& window, const QString& file) {
    bool failed = false;
    QObject::connect(&window.debugger(), &Debugger::failed, &window, [&] { failed = true; });
    // Layouts and plots each take a turn of the event loop to catch up.
    constexpr int kQuietTurns = 8;
    for (int quiet = 0; quiet < kQuietTurns; quiet = window.isSettled() ? quiet + 1 : 0) {
        QEventLoop pause;
        QTimer::singleShot(10, &pause, &QEventLoop::quit);
        pause.exec();
    }
    QImage picture = window.grab().toImage();
    picture.setText("Software", QString::fromUtf8(kPictureMark));
    QBuffer png;
    picture.save(&png, "PNG");
    replaceFile(pathOf(file), {png.data().toStdString()});
    return failed ? kBadInput : 0;
}

/// Qt's platform for no display warns, each time that a layout changes, that it has no window manager to tell.
void drawOffScreen() {
    qputenv("QT_QPA_PLATFORM", "offscreen");
    static const QtMessageHandler print =
        qInstallMessageHandler([](QtMsgType type, const QMessageLogContext& context, const QString& message) {
            if (!message.startsWith("This plugin does not support")) print(type, context, message);
        });
}

int launch(int argc, char** argv) {
    const bool hasDisplay = qEnvironmentVariableIsSet("DISPLAY") || qEnvironmentVariableIsSet("WAYLAND_DISPLAY") ||
                            qEnvironmentVariableIsSet("QT_QPA_PLATFORM");
    if (!hasDisplay) drawOffScreen();
    const QApplication application(argc, argv);
    QApplication::setOrganizationName("genscope");
    QApplication::setApplicationName("genscope");
    QApplication::setApplicationVersion(GENSCOPE_VERSION);
    QApplication::setDesktopFileName("genscope");

    QCommandLineParser parser;
    parser.setApplicationDescription("Steps LLM generation one forward call at a time, and shows what each call did.");
    parser.addPositionalArgument(
        "FILE", "Models, embedding files, traces or a script, as if dropped on the window. Two of a kind are compared.",
        "[FILE...] | SCRIPT.py [-- ARGS...] | LLAMA_CPP_PROGRAM -- ARGS...");
    parser.addOptions(
        {{"step", "Select step N, running a model or a script up to that step.", "N"},
         {"python", "The Python for a script, a chat template, or a model that the engine does not support.", "PYTHON"},
         {"ssh",
          "The script, model or trace is on this host, which your ssh reaches. --python is then its own, and may start "
          "with a launcher.",
          "HOST"},
         {"screenshot", "Save a picture of the window, and exit.", "OUT.png"},
         {"force", "Let the picture overwrite a file that genscope did not write, unless it is one of the inputs."}});
    parser.addHelpOption();
    parser.addVersionOption();
    if (!parser.parse(QApplication::arguments())) return complain(parser.errorText());
    parser.process(application);
    const auto step = parseInteger(parser.value("step").toStdString());
    if (parser.isSet("step") && step < 0) return complain("--step: expected a whole number, 0 or more");
    const bool onlyPictures = parser.isSet("screenshot");
    if (!hasDisplay && !onlyPictures) return complain("there is no display. Use genscope-cli here, or --screenshot");

    std::vector<std::string> files;
    for (const QString& file : parser.positionalArguments()) files.push_back(pathOf(file));
    std::optional<ScratchFolder> scratch;
    if (onlyPictures) {
        requireReplaceable(pathOf(parser.value("screenshot")), OutputKind::Picture,
                           std::vector<Path>(files.begin(), files.end()), parser.isSet("force"));
        sessions::keepIn(scratch.emplace().path());
    }
    theme::apply(QSettings().value("dark", theme::isDark()).toBool() ? theme::Mode::Dark : theme::Mode::Light);
    MainWindow window(!onlyPictures);
    window.show();
    Debugger& debugger = window.debugger();
    const std::string python = pathOf(parser.value("python"));
    const auto remote = parser.isSet("ssh") ? debugger.hosts().at({pathOf(parser.value("ssh")), python}) : nullptr;
    if (!remote) debugger.setPython(python);
    // A file manager passes a bare name, so only more than that is taken for agreement to run a script.
    const bool hasArguments = QApplication::arguments().contains("--");
    if (hasArguments && !remote && !files.empty()) files[0] = programNamed(files[0]);
    const bool isAgreed = hasArguments || !parser.optionNames().isEmpty();
    const bool isPair = !hasArguments && (remote ? files.size() == 2 : pairAmong(files, python).has_value());
    if (!files.empty() && isScript(files[0]) && isAgreed && !isPair) {
        debugger.debugScript({.file = files[0],
                              .python = remote ? "" : python,
                              .arguments = {files.begin() + 1, files.end()},
                              .verifies = true,
                              .host = remote ? remote : thisMachine()});
    } else if (remote && files.empty() && !onlyPictures) {
        window.findChild<FileCommands*>()->browse(remote);
    } else {
        remote ? debugger.openOn(remote, files, isAgreed) : debugger.open(files, isAgreed);
    }
    // What is opened on a host joins the queue only once that has answered.
    if (step) debugger.enqueue([&debugger, step] { goToStep(debugger, *step); });
    return onlyPictures ? takeScreenshot(window, parser.value("screenshot")) : QApplication::exec();
}

}  // namespace
}  // namespace genscope::ui

int main(int argc, char** argv) {
    // A file that outgrows its limit is then an error to report, and not the end of the program.
    std::signal(SIGXFSZ, SIG_IGN);
    try {
        return genscope::ui::launch(argc, argv);
    } catch (const std::exception& error) {
        return genscope::ui::complain(error.what());
    }
}
