#include <QDockWidget>

#include "core/compare/diff.h"
#include "core/io/model_folder.h"
#include "core/io/npy.h"
#include "tests/ui/driver.h"
#include "ui/panels/timeline_panel.h"
#include "ui/widgets/plot_library.h"

namespace genscope::test {

/// Going back, branches, comparing and breakpoints.
class TimeTravelTest : public QObject {
    Q_OBJECT

private Q_SLOTS:
    void scrubbingMovesEveryView() {
        Driver user;
        user.press(Qt::Key_F10, 5);
        auto* timeline = user.in<ui::Timeline>("timeline");
        QTest::mouseClick(timeline, Qt::LeftButton, {}, {timeline->xOf(2), 15});
        user.settle();
        QCOMPARE(user.chart("cache").selected[0].y, only(2));
        QCOMPARE(user.chart("masks").selected[0].y, only(6));
        QCOMPARE(user.chart("state", 1).series[0].x.size(), 3);
        QCOMPARE(user.chart("placement").cellText(3, 2), "2×7");
        QVERIFY(user.tableText("next").startsWith("␣to|"));
        user.press(Qt::Key_F10);
        QCOMPARE(std::pair(user.moment().step(), user.stepCount()), std::pair(int64_t{3}, int64_t{5}));
    }

    void anotherTokenStartsABranchThatEqualsAFreshRun() {
        Driver user;
        user.pick("devices", "cpu:0");
        user.press(Qt::Key_F5);
        const QString story = user.tokens();
        user.press(Qt::ALT | Qt::Key_Home);
        user.press(Qt::ALT | Qt::Key_Right, 4);
        QVERIFY(user.tableText("next").section('\n', 1, 1).startsWith("␣kitchen"));
        user.click(user.in<QTreeWidget>("next"), 1, true);
        user.press(Qt::Key_F5);
        QVERIFY_HOLDS(user.tokens(), "went to the kitchen. Soup");
        const Run fresh("", {{.kind = Segment::Kind::Text, .text = "Once upon a time, Mia went to the kitchen"}},
                        {.maxNewTokens = 30});
        const TraceDiff comparison = compareTraces(fresh.trace(), *user.moment().trace);
        QVERIFY(!comparison.first && comparison.onlyInA == 0);

        user.trigger("compareView");
        QVERIFY_HOLDS(user.window.findChild<QLabel*>("divergence")->text(), "step 4, position 9");
        QVERIFY_HOLDS(user.tableText("compare"), "9| garden| kitchen|");
        const Chart& map = user.in<ui::ChartView>("compare")->chart();
        QCOMPARE(map.selected[0].x, only(9));
        // Once the tokens have parted, the numbers differ as a matter of course.
        QVERIFY(std::ranges::all_of(map.heat.values.values, [](float cell) { return std::isnan(cell); }));
        user.pick("branches", "0: main");
        QCOMPARE(user.tokens(), story);
    }

    void anotherTraceCanBeCompared() {
        const Run other("", {{.kind = Segment::Kind::Text, .text = "Once upon a time,"}}, {.prefillChunk = 2});
        Driver user;
        user.press(Qt::Key_F10, 3);
        user.trigger("compareView");
        user.onFileDialog(other.path);
        user.pick("compareWith", "Another");
        QCOMPARE(
            user.window.findChild<QLabel*>("divergence")->text(),
            "The two agree over 7 positions, but some positions were not compared. Not compared: 3 positions that the "
            "second trace does not reach. "
            "The other trace is incomplete.");
    }

    void twoDroppedTracesAreComparedInTheWholeWindow() {
        const Run good("", {{.kind = Segment::Kind::Text, .text = "Once upon a time,"}});
        const Run bad("", {{.kind = Segment::Kind::Text, .text = "Once upon a day,"}});
        Driver user;
        user.drop({good.path, bad.path});
        QTRY_VERIFY(user.window.findChild<QLabel*>("divergence")->text().contains("different prompts"));
        const auto docks = user.window.findChildren<QDockWidget*>();
        QCOMPARE(std::ranges::count_if(docks, &QWidget::isVisible), 1);
    }

    void switchingTheFaultAtAnEarlierStepBranches() {
        Driver user;
        user.trigger("addSea");
        user.pick("fault", "refeed");
        user.press(Qt::Key_F10, 3);
        QVERIFY(user.tokens().count("E0") == 3);
        user.press(Qt::ALT | Qt::Key_Home);
        user.pick("fault", "none");
        user.press(Qt::Key_F5);
        QVERIFY_HOLDS(user.tokens(), "went to the sea.");
        QCOMPARE(user.moment().trace->branches().back(), (Branch{1, 0, 1, "fault off"}));
        QCOMPARE(summaryOf(*user.moment().verdict), "");
    }

    void anEditByHandIsABranchThatTheRulesJudge() {
        Driver user;
        user.press(Qt::Key_F10, 2);
        user.fillIn({{"editKind", "Hide a key"}, {"slot", "2"}});
        user.press(Qt::CTRL | Qt::Key_I);
        QCOMPARE(user.moment().trace->branch(), 1);
        QCOMPARE(summaryOf(*user.moment().verdict), "mask-causality@2");
        QCOMPARE(user.chart("masks").inkAt(2, 6), Ink::Wrong);
        user.fillIn({{"editKind", "Zero one slot"}, {"slot", "99"}});
        user.press(Qt::CTRL | Qt::Key_I);
        QVERIFY_HOLDS(user.banner(), "no key at that slot");
        user.fillIn({{"editKind", "Zero one head"}});
        user.press(Qt::CTRL | Qt::Key_I);
        QCOMPARE(summaryOf(*user.moment().verdict), "mask-causality@2 state-continuity@3");
    }

    void aBreakpointStopsARun_data() {
        QTest::addColumn<QString>("field");
        QTest::addColumn<QString>("value");
        QTest::addColumn<int>("step");
        QTest::newRow("step") << "step" << "3" << 3;
        QTest::newRow("text") << "text" << "the gard" << 4;
        QTest::newRow("token") << "token" << QString::number(loadTokenizer("").encode(" to", false)[0]) << 2;
        QTest::newRow("norm") << "norm" << "1e-4" << 0;
        QTest::newRow("finding") << "finding" << "" << 0;
        QTest::newRow("NaN") << "nonFinite" << "" << 0;
    }

    void aBreakpointStopsARun() {
        QFETCH(const QString, field);
        QFETCH(const QString, value);
        Driver user;
        if (value.isEmpty()) {
            writeNpy(user.folder.path() / "nan.npy", {{1, 96}, std::vector<float>(96, NAN)});
            user.drop({user.folder.path() / "nan.npy"});
            user.configure([](LoadOptions&, RunOptions& run) { run.ignoreEos = true; });
        }
        user.fillIn({{field, value}});
        user.press(Qt::Key_F9);
        user.press(Qt::Key_F5);
        QTEST(static_cast<int>(user.moment().step()), "step");
        QVERIFY_HOLDS(user.news(), "Stopped at step");
    }
};

}  // namespace genscope::test

QTEST_MAIN(genscope::test::TimeTravelTest)
#include "time_travel_test.moc"
