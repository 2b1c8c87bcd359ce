#include <QComboBox>
#include <QLabel>
#include <QLineEdit>
#include <QListWidget>
#include <QPlainTextEdit>
#include <QPushButton>
#include <QSettings>
#include <QToolButton>
#include <fstream>

#include "core/session/tensors.h"
#include "core/target/engine.h"
#include "tests/ui/llama_answers.h"
#include "ui/state/qt_strings.h"

namespace genscope::test {

namespace {

constexpr const char* kPython = "~/an env/bin/python";
constexpr const char* kMain = R"(import sys, torch, transformers
from helper import generate
model = transformers.AutoModelForCausalLM.from_pretrained(sys.argv[1], dtype=torch.float32)
print("arguments", sys.argv[2:])
generate(model)
sys.exit(int(input()))
)";
constexpr const char* kHelper = R"(import torch
def generate(model):
    cache, fed = None, torch.tensor([[5, 6, 7, 30, 9, 11]])
    for step in range(4):
        out = model(fed, position_ids=torch.arange(fed.shape[1])[None], past_key_values=cache)
        cache, fed = out.past_key_values, out.logits[:, -1:].argmax(-1)
)";

/// Deals with each of the dialogs that follow one another.
void onDialogs(Driver& user, const std::vector<std::function<void(QDialog&)>>& fills) {
    if (fills.empty()) return;
    user.onDialog([&user, fills](QDialog& dialog) {
        fills.front()(dialog);
        onDialogs(user, {fills.begin() + 1, fills.end()});
    });
}

std::function<void(QDialog&)> filling(const std::map<QString, QString>& fields) {
    return [fields](QDialog& dialog) {
        for (const auto& [name, value] : fields) {
            if (auto* box = dialog.findChild<QComboBox*>(name)) box->setCurrentText(value);
            if (auto* field = dialog.findChild<QLineEdit*>(name)) field->setText(value);
        }
        dialog.accept();
    };
}

/// Through File ▸ Open on a Host. It returns once the last dialog has been closed and the window has settled.
void openOnHost(Driver& user, std::vector<std::function<void(QDialog&)>> fills) {
    const auto isDone = std::make_shared<bool>(false);
    fills.back() = [last = fills.back(), isDone](QDialog& dialog) {
        last(dialog);
        *isDone = true;
    };
    onDialogs(user, fills);
    user.trigger("openOnHost");
    if (!QTest::qWaitFor([&] { return *isDone; }, 120000)) qFatal("a dialog never came: %s", qPrintable(user.banner()));
    user.settle();
}

QString textOf(Driver& user, const char* panel) {
    return user.in<QPlainTextEdit>(panel)->toPlainText();
}

}  // namespace

class SshTest : public QObject {
    Q_OBJECT

    ScratchFolder folder_;
    QProcess host_;
    std::optional<LlamaAnswers> answers_;

    Path home() const { return folder_.path() / "home"; }

    /// See ssh_host.py.
    QByteArray tell(const QByteArray& order) {
        if (!order.isEmpty()) host_.write(order + "\n");
        while (!host_.canReadLine()) {
            if (!host_.waitForReadyRead(120000)) qFatal("the host's keeper does not answer");
        }
        return host_.readLine().trimmed();
    }

    void compare(Driver& user, int64_t step) {
        const auto target = user.window.debugger().target();
        const OpenTensor tensor(target, {0, step}, "model.layers.1.mlp");
        QVERIFY(largestDifference(tensor.whole().values, (*answers_)["mlp" + std::to_string(step)]) < 2e-5);
    }

private Q_SLOTS:
    void initTestCase() {
        host_.setProcessChannelMode(QProcess::ForwardedErrorChannel);
        qputenv("GENSCOPE_BUILD", ownFolder().parent_path().c_str());
        host_.start(likelyPythons(*thisMachine()).front().c_str(),
                    {GENSCOPE_TEST_SOURCES "/support/ssh_host.py", folder_.path().c_str()});
        QCOMPARE(tell({}), "ready");
        qputenv("PATH", (folder_.path() / "bin:").c_str() + qgetenv("PATH"));
        answers_.emplace();
        std::filesystem::create_directories(home() / "my work");
        std::ofstream(home() / "my work/main.py") << kMain;
        std::ofstream(home() / "my work/helper.py") << kHelper;
    }

    void cleanup() {
        tell("delay 0");
        QCOMPARE(tell("leftovers"), "[]");
    }

    void cleanupTestCase() {
        host_.closeWriteChannel();
        host_.waitForFinished();
    }

    void aScriptThereGoesFromAPasswordToItsLine() {
        Driver user;
        const auto answering = [](const char* question, const char* answer, QLineEdit::EchoMode echo) {
            return [=](QDialog& dialog) {
                QVERIFY_HOLDS(dialog.findChild<QLabel*>("question")->text(), question);
                QCOMPARE(dialog.findChild<QLineEdit*>("answer")->echoMode(), echo);
                filling({{"answer", answer}})(dialog);
            };
        };
        const auto browsing = [](QDialog& dialog) {
            auto* list = dialog.findChild<QListWidget*>("entries");
            for (const char* name : {"my work", "main.py"}) {
                QTRY_COMPARE(list->findItems(name, Qt::MatchExactly).size(), 1);
                Q_EMIT list->itemActivated(list->findItems(name, Qt::MatchExactly).front());
            }
        };
        openOnHost(
            user, {filling({{"host", "stranger"}, {"python", kPython}}), answering("SHA256:", "yes", QLineEdit::Normal),
                   answering("password", "wrong", QLineEdit::Password),
                   answering("password", "it's a $ecret", QLineEdit::Password), browsing,
                   filling({{"arguments", QString("%1 '$HOME *'").arg(checkpoint("llama").c_str())}})});
        QCOMPARE(user.banner(), "");
        QVERIFY_HOLDS(user.window.windowTitle(), "on stranger");
        QSettings().sync();
        QVERIFY(bytesOf(ui::pathOf(QSettings().fileName())).find("ecret") == std::string::npos);

        user.press(Qt::Key_F5);
        QCOMPARE(user.news(), "Stopped at step 1: a rule fired.");
        QVERIFY_HOLDS(user.tableText("findings"), "position 0, expected 6");
        QTRY_VERIFY(textOf(user, "output").contains("arguments ['$HOME *']"));
        // The trace holds only the script, and names the other file from the host's home.
        QVERIFY(user.markedLine().startsWith("5 out = model(fed"));
        QVERIFY_HOLDS(textOf(user, "source"), "def generate(model):");
        QVERIFY(!user.window.findChild<QToolButton*>("openInEditor")->isEnabled());
        compare(user, 0);

        user.press(Qt::ALT | Qt::Key_Home);
        user.drop({answers_->file("rows")});
        user.press(Qt::Key_F10);
        QCOMPARE(user.window.debugger().place(), (Place{1, 1}));
        QCOMPARE(user.moment().record->fed, 4);
        user.pick("branches", "main");
        user.press(Qt::ALT | Qt::Key_End);
        auto* line = user.window.findChild<QLineEdit*>("programInput");
        line->setText("3");
        QTest::keyClick(line, Qt::Key_Return);
        user.press(Qt::Key_F5);
        QVERIFY_HOLDS(user.news(), "ended with status 3");
        QVERIFY(!user.passOnReport("copyReport").isEmpty());

        // Nobody is asked to log in again.
        user.press(Qt::CTRL | Qt::Key_R);
        user.press(Qt::Key_F10, 2);
        tell("cut");
        QTRY_VERIFY(user.banner().contains("The connection to stranger was lost"));
        QVERIFY_HOLDS(user.banner(), "Restart runs the script again");
        QCOMPARE(user.stepCount(), 2);
        QCOMPARE(tell("leftovers"), "[]");
    }

    void aModelThereGoesOnAfterItsConnectionIsKilled() {
        tell("engine on");
        Driver user;
        ui::Debugger& debugger = user.window.debugger();
        openOnHost(user, {filling({{"host", "behind"}}), filling({{"name", checkpoint("llama").c_str()}})});
        QVERIFY(debugger.host()->isRemote() && !debugger.isOutsideEngine());
        user.configure([](LoadOptions&, RunOptions& run) { run = {.maxNewTokens = 1000000, .ignoreEos = true}; });
        debugger.inputs().reset({{.ids = {5, 6, 7, 30, 9, 11}}});
        user.press(Qt::Key_F10, 3);
        compare(user, 2);

        tell("delay 0.025");
        debugger.stepper().run();
        QTRY_VERIFY_WITH_TIMEOUT(user.stepCount() > 60, 120000);
        const int64_t seen = user.stepCount();
        tell("cut");
        user.settle();
        QVERIFY_HOLDS(user.banner(), "The connection to behind was lost");
        QCOMPARE(tell("leftovers"), "[]");
        const int64_t kept = user.stepCount();
        QVERIFY(kept >= seen);
        QCOMPARE(user.moment().verdict->complete, false);

        tell("delay 0");
        // The second is disabled, and must not reach the list of dtypes or devices, which would start over.
        user.press(Qt::ALT | Qt::Key_End, 2);
        user.press(Qt::Key_F10);
        QCOMPARE(user.stepCount(), kept + 1);
        // It has run past the model's short context.
        QCOMPARE(user.moment().verdict->findings.size(), 1);
        QCOMPARE(user.moment().verdict->findings.front().rule, "cache-overflow");
        compare(user, 3);

        debugger.openModel("");
        user.settle();
        QCOMPARE(tell("leftovers"), "[]");
    }

    void onlyWhatIsShownOfATensorComes() {
        tell("engine on");
        Driver user;
        ui::Debugger& debugger = user.window.debugger();
        debugger.openOn(debugger.hosts().at({"box"}), {checkpoint("llama")});
        user.settle();
        debugger.inputs().reset({{.ids = std::vector<int64_t>(2000, 7)}});
        user.press(Qt::Key_F10);
        const OpenTensor tensor(debugger.target(), {0, 0}, "model.layers.1.mlp");
        const int64_t before = tell("bytes").toLongLong();
        QCOMPARE(tensor.read({{{0, 1}}, {{0, 2000}, 20}, {{0, 32}, 4}}).shape, (Shape{1, 100, 8}));
        QVERIFY(tell("bytes").toLongLong() - before < 64000);
    }

    void aTraceThereIsFollowedAndTwoThingsThereAreCompared() {
        tell("engine off");
        const auto target = startEngine(thisMachine(), checkpoint("llama"), {}, false);
        DebugSession writer(target, home() / "live.gstrace", {});
        const auto step = [&](const std::vector<Segment>& inputs, const char* fault) {
            writer.advance({.from = writer.place(), .inputs = inputs, .tampering = {fault}}, {},
                           [](Place) { return false; });
        };
        step({{.ids = {5, 6, 7}}}, "");
        Driver user;
        openOnHost(user, {filling({{"host", "box"}, {"python", kPython}}), filling({{"name", "live.gstrace"}})});
        QCOMPARE(user.stepCount(), 1);
        QTRY_VERIFY(user.label("liveState").contains("another program is writing"));
        step({}, "full-positions-on-decode");
        QTRY_VERIFY_WITH_TIMEOUT(user.tableText("findings").contains("position-count"), 30000);
        tell("cut");
        QTRY_VERIFY(user.banner().contains("The connection to box was lost"));
        QCOMPARE(user.stepCount(), 2);

        const auto agreeing = [](QDialog& dialog) {
            for (QPushButton* button : dialog.findChildren<QPushButton*>()) {
                if (button->text().contains("Run and Compare")) button->click();
            }
        };
        std::ofstream(home() / "port.py") << "import sys; sys.path[0] += '/my work'\nimport helper, transformers\n"
                                          << "helper.generate(transformers.AutoModelForCausalLM.from_pretrained('"
                                          << checkpoint("llama") << "', dtype='float32'))\n";
        openOnHost(user,
                   {filling({}), filling({{"name", "port.py"}, {"other", checkpoint("llama").c_str()}}), agreeing});
        QVERIFY_HOLDS(user.label("divergence"), "step 1");
        QVERIFY(user.window.debugger().host()->isRemote());
    }

    void aLoginThatIsGivenUpChangesNothing() {
        Driver user;
        std::ofstream(folder_.path() / "known_hosts") << "";
        openOnHost(user, {filling({{"host", "box"}}), [](QDialog& dialog) { dialog.reject(); }});
        QCOMPARE(user.news(), "Cancelled.");
        openOnHost(user, {filling({{"host", "box"}}), filling({})});
        QVERIFY_HOLDS(user.banner(), "Host key verification failed");
        QCOMPARE(std::filesystem::file_size(folder_.path() / "known_hosts"), 0);
        QVERIFY(user.window.debugger().isLive());
    }
};

}  // namespace genscope::test

QTEST_MAIN(genscope::test::SshTest)
#include "ssh_test.moc"
