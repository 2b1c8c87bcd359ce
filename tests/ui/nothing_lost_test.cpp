#include <QApplication>
#include <QClipboard>
#include <QLabel>
#include <QPushButton>
#include <QSignalSpy>

#include "core/trace/copy.h"
#include "core/trace/describe.h"
#include "tests/ui/driver.h"
#include "ui/state/session_store.h"
#include "ui/widgets/banner.h"

namespace genscope::test {

/// Earlier sessions, and files that change under the window.
class NothingLostTest : public QObject {
    Q_OBJECT

    static constexpr int kPatience = 60000;

    static QString labelOf(const Driver& user, const char* name) {
        return user.window.findChild<QLabel*>(name)->text();
    }

    static void writeSteps(TraceWriter& writer, const Run& run, Range steps) {
        for (int64_t step = steps.begin; step < steps.end; ++step)
            writer.write(*run.trace().record(step), segmentsBefore(run.trace(), step));
    }

private Q_SLOTS:
    void theOldestSessionCanGoOn() {
        Driver user;
        const Path folder = user.moment().trace->path().parent_path();
        const Run run("", {{.ids = {5}}});
        for (int number = 10; number < 33; ++number)
            run.trace().exportTo(folder / ("1999 " + std::to_string(number) + ".1.gstrace"));
        const Path oldest = ui::sessions::earlier().back();
        user.drop({oldest});
        user.press(Qt::Key_F10);
        QCOMPARE(user.banner(), "");
        QCOMPARE(user.stepCount(), 7);
        QCOMPARE(ui::sessions::earlier().size(), 21);
        QCOMPARE(ui::sessions::earlier().back(), oldest);
    }

    void aCrashedSessionIsOfferedOnceAndALiveOneNever() {
        Driver user;
        const Path live = user.moment().trace->path();
        const Path crashed = live.parent_path() / "1999 demo.1.gstrace";
        Run("", {{.ids = {5}}}).trace().exportTo(crashed);
        for (const bool reopens : {true, false}) {
            // The live session's lock, as an hour later, and a copy that no process holds.
            const Path lock = Path(live).concat("-open");
            copy_file(lock, Path(crashed).concat("-open"));
            for (const Path& each : {lock, Path(crashed).concat("-open")})
                last_write_time(each, last_write_time(each) - std::chrono::hours(1));
            ui::MainWindow window;
            const auto* banner = window.findChild<ui::Banner*>();
            QVERIFY_HOLDS(banner->message(), "did not close");
            if (reopens) banner->findChildren<QPushButton*>().back()->click();
            if (!reopens) window.debugger().openTrace(crashed);
            QTRY_COMPARE_WITH_TIMEOUT(window.debugger().document().stepCount(), 6, kPatience);
            QCOMPARE(banner->message(), "");
            QVERIFY(!ui::MainWindow().findChild<ui::Banner*>()->message().contains("did not close"));
        }
    }

    void aTraceThatIsRecordedAgainIsReloaded_data() {
        QTest::addColumn<bool>("wasKilled");
        QTest::newRow("closed") << false;
        QTest::newRow("killed") << true;
    }

    void aTraceThatIsRecordedAgainIsReloaded() {
        QFETCH(bool, wasKilled);
        Run broken("mamba2", {{.ids = {5}}}, {.maxNewTokens = 5});
        broken.session.step({"", {"zero-state layer=0"}});
        const Run fixed("mamba2", {{.ids = {5, 6}}}, {.maxNewTokens = 4});
        Driver user;
        const Path path = user.folder.path() / "run.gstrace";
        if (wasKilled) {
            for (const char* suffix : {"", "-wal"})
                copy_file(Path(broken.path).concat(suffix), Path(path).concat(suffix));
        } else {
            TraceWriter writer(path, broken.trace().session(), broken.trace().model());
            writeSteps(writer, broken, {0, 6});
        }
        user.drop({path});
        const QString findings = summaryOf(*user.moment().verdict);
        QVERIFY(!findings.isEmpty());
        QCOMPARE(labelOf(user, "liveState").contains("Incomplete"), wasKilled);
        const QSignalSpy failures(&user.window.debugger(), &ui::Debugger::failed);
        {
            TraceWriter writer(path, fixed.trace().session(), fixed.trace().model());
            // Even before the window has noticed, a command reads the run that is on view.
            user.passOnReport("copyReport");
            QVERIFY_HOLDS(QApplication::clipboard()->text(), "| Steps | 6 |");
            QVERIFY_HOLDS(user.banner(), "a copy of the earlier run");
            QCOMPARE(summaryOf(*user.moment().verdict), findings);

            writeSteps(writer, fixed, {0, 1});
            QTRY_VERIFY_WITH_TIMEOUT(user.banner().contains("this is the new run"), kPatience);
            QTRY_VERIFY_WITH_TIMEOUT(labelOf(user, "liveState").contains("Live"), kPatience);
            writeSteps(writer, fixed, {1, 4});
        }
        QTRY_VERIFY_WITH_TIMEOUT(user.moment().verdict->complete == true, kPatience);
        QCOMPARE(user.moment().trace->path(), path);
        QCOMPARE(user.stepCount(), 4);
        QCOMPARE(labelOf(user, "liveState"), "");
        user.pressButton("Compare with the Earlier Run");
        QVERIFY_HOLDS(labelOf(user, "divergence"), "position 1");
        QCOMPARE(labelOf(user, "divergence").contains("The other trace is incomplete"), wasKilled);
        QCOMPARE(failures.count(), 0);
    }

    void aTraceThatIsOverwrittenInPlaceIsReloaded() {
        Driver user;
        const Path path = user.folder.path() / "run.gstrace";
        const Path next = user.folder.path() / "next.gstrace";
        Run("gpt2", {{.ids = {5}}}, {.maxNewTokens = 2}).trace().exportTo(path);
        Run("gpt2", {{.ids = {5}}}, {.maxNewTokens = 5}).trace().exportTo(next);
        user.drop({path});
        resize_file(path, 5000);
        QTRY_VERIFY_WITH_TIMEOUT(user.banner().contains("could not be kept"), kPatience);
        copy_file(next, path, std::filesystem::copy_options::overwrite_existing);
        QTRY_COMPARE_WITH_TIMEOUT(user.stepCount(), 5, kPatience);
    }

    void nothingIsCalledCleanBeforeItIsJudged() {
        const Run run("gpt2", {{.ids = {5}}});
        ui::Document document;
        document.show(std::make_shared<TraceReader>(run.path), 0);
        QVERIFY_HOLDS(describeNoFindings(*document.moment().verdict, 6).c_str(), "not everything was checked");
    }
};

}  // namespace genscope::test

QTEST_MAIN(genscope::test::NothingLostTest)
#include "nothing_lost_test.moc"
