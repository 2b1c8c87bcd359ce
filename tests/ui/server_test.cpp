#include <QClipboard>
#include <QDockWidget>
#include <QSpinBox>

#include "tests/ui/driver.h"
#include "ui/state/lessons.h"

namespace genscope::test {

/// A serving engine's trace in the window: the lesson's recording of vLLM.
class ServerTest : public QObject {
    Q_OBJECT

private Q_SLOTS:
    void theLessonShowsTheSlotAndWhoLeftIt() {
        Driver user;
        const auto* lanes = user.window.findChild<QDockWidget*>("lanesDock");
        QVERIFY(lanes->isHidden());
        user.trigger("stale-state-slot");
        QVERIFY_HOLDS(user.banner(), "recording of vLLM");
        QVERIFY(!lanes->isHidden());
        QCOMPARE(user.moment().step(), 3);
        QCOMPARE(user.moment().request, 3);
        const PoolPlace place = user.moment().verdict->findings.at(0).marks.at(0).place.value();
        QCOMPARE(place.writer, 1);
        QCOMPARE(user.chart("blocks", 1).inkAt(3, place.number), Ink::Wrong);
        QCOMPARE(user.chart("blocks", 1).inkAt(4, place.number), Ink::Request);
        QVERIFY_HOLDS(user.hover(user.view("blocks", 1), 4, place.number), "held by request 3 since step 3");
        QVERIFY_HOLDS(user.hover(user.view("blocks", 1), 10, place.number), "free since step 8, after request 3");
        user.trigger("eos-never-tested");
        QVERIFY(lanes->isHidden());
    }

    void aChosenRequestIsShownAlone() {
        Driver user;
        user.drop({ui::serverLesson().trace});
        QVERIFY(user.tokens().startsWith("Tom and his dog"));
        QCOMPARE(user.chart("cache").y.all.begin, 3);
        user.click(user.view("lanes"), 1, 2);
        QCOMPARE(user.moment().step(), 1);
        QVERIFY(user.tokens().startsWith("There was a little"));
        QVERIFY(!user.tokens().contains("Tom and"));
        QVERIFY(user.chart("cache").note.starts_with("Request 2 "));
        QCOMPARE(user.moment().record->fed, 1);
        QCOMPARE(user.moment().all().record->fed, 3);
        QVERIFY_HOLDS(user.tableText("findings"), "request 3");
        user.trigger("requestsView");
        QVERIFY_HOLDS(user.tableText("requests"), "There was a little");
        QVERIFY(!user.tableText("requests").contains("request 3"));

        user.in<QSpinBox>("timeline")->setValue(4);
        user.settle();
        QVERIFY(user.chart("cache").whyEmpty.starts_with("Request 4 did not run in this step"));
        user.click(user.view("lanes"), 7, 4);
        QCOMPARE(user.chart("cache").inkAt(0, 7), Ink::Prompt);
    }

    void aCopiedReportLeavesTheOtherPromptsOut() {
        Driver user;
        user.drop({ui::serverLesson().trace});
        QVERIFY_HOLDS(user.passOnReport("copyReport"), "and not those of the run's");
        const QString report = QGuiApplication::clipboard()->text();
        QVERIFY_HOLDS(report, "Tom and his dog");
        QVERIFY_HOLDS(report, "One day, Mia went to the");
        QVERIFY(!report.contains("Once upon") && !report.contains("There was"));
        QVERIFY(!user.passOnReport("copyReport", true).contains("and not those"));
    }
};

}  // namespace genscope::test

QTEST_MAIN(genscope::test::ServerTest)
#include "server_test.moc"
