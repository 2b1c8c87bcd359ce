#include <QCheckBox>
#include <QLabel>
#include <QLineEdit>
#include <QMessageBox>
#include <QPlainTextEdit>
#include <QProcess>
#include <QPushButton>
#include <QToolButton>
#include <QTreeWidget>
#include <csignal>
#include <fstream>

#include "core/io/npy.h"
#include "core/target/python.h"
#include "tests/ui/driver.h"

namespace genscope::test {

namespace {

/// Its positions start from 0 at every step, unless that line is mended.
std::string loop(const char* positions = "0") {
    return std::string(R"(import os, sys, torch, transformers
model = transformers.AutoModelForCausalLM.from_pretrained(sys.argv[1])
print("process", os.getpid(), "<b>in</b>", os.path.basename(os.getcwd()), sys.argv[2:])
cache, fed, past, answer = None, torch.tensor([[5, 9, 17, 33, 4]]), 0, []
for step in range(5):
    positions = torch.arange(fed.shape[1])[None] + )") +
           positions + R"(
    out = model(fed, position_ids=positions, past_key_values=cache)
    cache, past, fed = out.past_key_values, past + fed.shape[1], out.logits[:, -1:].argmax(-1)
    answer.append(fed.item())
print("answer", answer)
sys.exit(int(input("status? ")))
)";
}

Path write(const Path& file, const std::string& text) {
    std::ofstream(file) << text;
    return file;
}

QString textOf(Driver& user, const char* panel) {
    return user.in<QPlainTextEdit>(panel)->toPlainText();
}

/// Runs tests/ui/other_family.py, whose answers are transformers' own.
void askTransformers(const QStringList& arguments) {
    const QString script = GENSCOPE_TEST_SOURCES "/ui/other_family.py";
    QCOMPARE(QProcess::execute(likelyPythons(*thisMachine()).front().c_str(), QStringList{script} + arguments), 0);
}

void compareLogits(Driver& user, const Path& expected) {
    const FloatArray ours = user.window.debugger().target()->logits();
    const std::vector<float> theirs = readNpy(MappedFile(expected)).toFloats();
    QCOMPARE(ours.values.size(), theirs.size());
    for (size_t token = 0; token < theirs.size(); ++token) QVERIFY(std::abs(ours.values[token] - theirs[token]) < 2e-5);
}

}  // namespace

class ScriptTest : public QObject {
    Q_OBJECT

    ScratchFolder made_;

private Q_SLOTS:
    void initTestCase() { askTransformers({made_.path().c_str()}); }

    void aScriptRunsOnlyOnceTheUserAgrees() {
        Driver user;
        const Path mark = user.folder.path() / "ran";
        const Path script =
            write(user.folder.path() / "a.py", "open('" + mark.string() + "', 'w')\nraise KeyError('mine')\n");
        user.onDialog([](QDialog& dialog) { dialog.reject(); });
        user.drop({script});
        QVERIFY(!isPresent(mark));
        QVERIFY(!user.window.debugger().isScript());

        user.fillIn({{"folder", "/no/such/folder"}});
        user.drop({script});
        QVERIFY_HOLDS(user.banner(), "/no/such/folder: no such folder");
        QVERIFY(user.window.debugger().isLive());

        user.fillIn({{"folder", user.folder.path().c_str()}});
        user.drop({script});
        QVERIFY(isPresent(mark));
        QVERIFY_HOLDS(user.news(), "ended with status 1");
        QVERIFY_HOLDS(user.tableText("findings"), "KeyError");
        QCOMPARE(user.markedLine(), "2 raise KeyError('mine')");
        QTRY_VERIFY(textOf(user, "output").contains("Traceback"));

        user.trigger("numbersView");
        QVERIFY(!user.chart("numbers").whyEmpty.empty());
        QCOMPARE(user.banner(), "");

        const Path trace = user.moment().trace->path();
        std::filesystem::remove(mark);
        user.drop({trace});
        user.press(Qt::Key_F5);
        QVERIFY(!isPresent(mark));
        QCOMPARE(user.markedLine(), "2 raise KeyError('mine')");
    }

    void goesFromABuggyScriptToItsLineAndOnToTheFix() {
        auto owner = std::make_unique<Driver>();
        Driver& user = *owner;
        const Path script = write(user.folder.path() / "loop.py", loop());
        user.fillIn({{"arguments", QString("%1 'two words'").arg((made_.path() / "model").c_str())}});
        user.drop({script});
        QCOMPARE(user.stepCount(), 0);
        QCOMPARE(user.moment().model().family, "lfm2");
        QTRY_VERIFY(textOf(user, "output")
                        .contains(QString("<b>in</b> %1 ['two words']").arg(user.folder.path().filename().c_str())));

        user.press(Qt::Key_F5);
        QCOMPARE(user.news(), "Stopped at step 1: a rule fired.");
        QVERIFY_HOLDS(user.tableText("findings"), "position 0, expected 5");
        QCOMPARE(user.markedLine(), "7 out = model(fed, position_ids=positions, past_key_values=cache)");
        user.trigger("inspectorView");
        QVERIFY_HOLDS(user.tableText("inspector"), "position_ids|layers 0–3|[1, 1]|int64|cpu:0|was [1, 5]|[[0]]|");

        qputenv("GENSCOPE_EDITOR", "cp {file} " + QByteArray((user.folder.path() / "at{line}").c_str()));
        user.window.findChild<QToolButton*>("openInEditor")->click();
        QTRY_VERIFY(isPresent(user.folder.path() / "at7"));

        const auto process = [&] { return textOf(user, "output").section("process ", 1).section(' ', 0, 0).toInt(); };
        const int first = process();
        write(script, loop("past"));
        user.press(Qt::CTRL | Qt::Key_R);
        QVERIFY(first > 0 && kill(first, 0) != 0);
        user.press(Qt::Key_F10, 3);
        QCOMPARE(user.moment().verdict->findings.size(), 0);
        user.trigger("compareView");
        QVERIFY_HOLDS(user.window.findChild<QLabel*>("divergence")->text(), "step 1, position 5");

        user.trigger("numbersView");
        user.pick("numbersKind", "logit lens");
        QCOMPARE(user.chart("numbers").heat.values.shape, (Shape{4, 5}));
        user.drop({made_.path() / "rows.npy"});
        user.press(Qt::Key_F10);
        QCOMPARE(user.moment().trace->branch(), 1);
        compareLogits(user, made_.path() / "injected.npy");
        user.pick("branches", "main");
        user.press(Qt::ALT | Qt::Key_Home);
        user.fillIn({{"editKind", "Hide a key"}, {"slot", "2"}});
        user.press(Qt::CTRL | Qt::Key_I);
        QVERIFY_HOLDS(user.tableText("findings"), "mask-causality");

        user.pick("branches", "main");
        user.press(Qt::ALT | Qt::Key_End);
        auto* line = user.window.findChild<QLineEdit*>("programInput");
        line->setText("3");
        QTest::keyClick(line, Qt::Key_Return);
        user.press(Qt::Key_F5);
        QCOMPARE(user.news(), "The program has ended with status 3.");
        QCOMPARE(user.stepCount(), 5);
        QTRY_VERIFY(textOf(user, "output").contains(bytesOf(made_.path() / "answer.txt").c_str()));
        user.press(Qt::CTRL | Qt::Key_G);
        QCOMPARE(user.window.debugger().place(), (Place{3, 5}));
        const int second = process();
        owner.reset();
        QVERIFY(second > 0 && kill(second, 0) != 0);
    }

    void aFamilyThatTheEngineLacksHasEveryViewAndTakesEmbeddings() {
        Driver user;
        user.drop({made_.path() / "model"});
        QVERIFY_HOLDS(user.news(), "transformers");
        user.window.debugger().inputs().reset({{.ids = {5, 9, 17, 33, 4}}});
        user.press(Qt::Key_F10, 3);
        for (const char* view : {"cache", "masks", "state", "placement"})
            QCOMPARE(QString::fromStdString(user.chart(view).whyEmpty), "");
        user.press(Qt::Key_F10);
        user.press(Qt::SHIFT | Qt::Key_F10);
        user.drop({made_.path() / "rows.npy"});
        user.press(Qt::Key_F10);
        QCOMPARE(user.window.debugger().place(), (Place{1, 3}));
        compareLogits(user, made_.path() / "injected.npy");
        QCOMPARE(user.moment().verdict->findings.size(), 0);
        user.press(Qt::CTRL | Qt::Key_R);
        QCOMPARE(user.stepCount(), 0);
        QCOMPARE(user.waiting(0).ids, (std::vector<int64_t>{5, 9, 17, 33, 4}));
        QCOMPARE(user.banner(), "");
    }

    void aCheckpointsOwnCodeRunsOnlyIfTheUserSaysSo() {
        Driver user;
        const Path mark = made_.path() / "code-ran";
        qputenv("HF_MODULES_CACHE", (user.folder.path() / "modules").c_str());
        user.onDialog([](QDialog& dialog) { dialog.reject(); });
        user.drop({made_.path() / "remote"});
        QVERIFY(!isPresent(mark));
        QCOMPARE(user.moment().model().family, "nemotron_h");
        user.onDialog([](QDialog& dialog) {
            for (QPushButton* button : dialog.findChildren<QPushButton*>()) {
                if (button->text() == "Run Its Code") button->click();
            }
        });
        user.drop({made_.path() / "remote"});
        QVERIFY(isPresent(mark));
        user.press(Qt::Key_F10);
        QCOMPARE(user.moment().model().family, "own_code");
        QCOMPARE(user.stepCount(), 1);
    }
};

}  // namespace genscope::test

QTEST_MAIN(genscope::test::ScriptTest)
#include "script_test.moc"
