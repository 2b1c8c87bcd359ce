#include "core/io/model_folder.h"
#include "tests/ui/driver.h"
#include "ui/state/lessons.h"
#include "ui/widgets/plot_library.h"
#include "ui/widgets/theme.h"

namespace genscope::test {

/// Lessons, what is remembered between runs, and traces that other programs write.
class DesktopTest : public QObject {
    Q_OBJECT

private Q_SLOTS:
    void everyFaultHasALessonWithABrokenAndAFixedBranch() {
        Driver user;
        QCOMPARE(ui::allLessons().size(), allFaults().size());
        for (const Fault& fault : allFaults()) {
            user.trigger(fault.name);
            QCOMPARE(user.banner().count(QRegularExpression(R"(\.( |$))")), 3);
            QVERIFY2(summaryOf(*user.moment().verdict).startsWith(fault.caughtBy), fault.name);
            QCOMPARE(user.moment().step(), user.moment().verdict->findings[0].step);
            user.pressButton("Fixed");
            QCOMPARE(summaryOf(*user.moment().verdict), "");
        }
        user.drop({checkpoint("gpt2")});
        QCOMPARE(user.window.debugger().runOptions(), RunOptions());
        QCOMPARE(user.banner(), "");
    }

    void textStaysText() {
        Driver user;
        const Path model = user.folder.path() / "<b>a&b";
        copy(demoModelFolder(), model);
        user.drop({model});
        user.type("<img src=x>=1+1");
        QVERIFY_HOLDS(user.in<QListWidget>("input")->item(0)->toolTip(), "&lt;img src=x&gt;");
        user.press(Qt::Key_F10);
        QVERIFY(user.tokens().startsWith("<img src=x>=1+1"));
        auto* recent = user.window.findChild<QMenu*>("recent");
        Q_EMIT recent->aboutToShow();
        QVERIFY(recent->actions().front()->text().endsWith("<b>a&&b"));
        for (const QLabel* label : user.window.findChildren<QLabel*>()) {
            QVERIFY2(label->textFormat() == Qt::PlainText || !label->text().contains("<b>a"),
                     qPrintable(label->text()));
        }
        user.trigger("logView");
        QVERIFY_HOLDS(user.window.findChild<QPlainTextEdit*>("log")->toPlainText(), "loaded <b>a&b");
    }

    void theLayoutAndThemeAreRememberedAndFitALaptop() {
        Driver user;
        user.press(Qt::Key_F5);
        const auto* docks = user.window.findChild<QMainWindow*>();
        user.window.resize(1366, 700);
        QTRY_COMPARE(docks->size(), docks->parentWidget()->size());
        QCOMPARE(user.window.size(), QSize(1366, 700));
        // The same screen at a scale of 2.
        QVERIFY(user.window.minimumSizeHint().width() <= 683 && user.window.minimumSizeHint().height() <= 350);
        user.press(Qt::CTRL | Qt::Key_D);
        QVERIFY(ui::theme::isDark() && QSettings().value("dark").toBool());
        QVERIFY(user.view("cache")->grab().toImage().pixelColor(200, 25).lightness() < 128);
        for (const bool isFirst : {true, false}) {
            ui::MainWindow window;
            window.show();
            auto* dock = window.findChild<QDockWidget*>("modelDock");
            QCOMPARE(dock->isVisible(), isFirst);
            dock->close();
            window.close();
        }
    }

    void modelsInTheLocalCacheAreOffered() {
        Driver user;
        const Path snapshot = user.folder.path() / "hub/models--me--tiny/snapshots/abc";
        create_directories(snapshot);
        copy(Path(checkpoint("mamba")), snapshot);
        qputenv("HF_HUB_CACHE", (user.folder.path() / "hub").c_str());
        auto* menu = user.window.findChild<QMenu*>("cachedModels");
        Q_EMIT menu->aboutToShow();
        menu->actions().back()->trigger();
        user.settle();
        QCOMPARE(user.moment().model().name, "me/tiny");
    }

    void aTraceIsFollowedWhileItIsWritten() {
        auto run = std::make_unique<Run>("mamba2", std::vector<Segment>{{.ids = {5}}});
        Driver user;
        user.drop({run->path});
        run->session.step({"", {"zero-state layer=0"}});
        QTRY_COMPARE_WITH_TIMEOUT(summaryOf(*user.moment().verdict), "state-continuity@6", 60000);
        QCOMPARE(user.moment().step(), 6);
    }

    void theRanksOfOneRunShareThePlacementView() {
        const Run run("llama", {{.ids = {5}}});
        Driver user;
        for (const int64_t rank : {0, 1, 2}) {
            TraceWriter(user.folder.path() / ("run.rank" + std::to_string(rank) + ".gstrace"),
                        {.rank = rank, .group = rank < 2 ? "ours" : "older"}, run.trace().model())
                .write(*run.trace().record(0));
        }
        user.drop({user.folder.path() / "run.rank1.gstrace"});
        const Chart& placement = user.chart("placement");
        QCOMPARE(placement.captions.size(), 2);
        QVERIFY(placement.captions[0].text.starts_with("rank 0 cpu:0") &&
                placement.captions[1].text.starts_with("rank 1 cpu:0"));
        QCOMPARE(placement.inkAt(0, 6), Ink::Cache);
    }

    void aLargeStepIsReadInTheBackground() {
        const Run run("", {{.ids = std::vector<int64_t>(2100, 300)}}, {.maxNewTokens = 1});
        Driver user;
        user.drop({run.path});
        QCOMPARE(user.chart("masks").inkAt(2000, 2050), Ink::Visible);
    }
};

}  // namespace genscope::test

QTEST_MAIN(genscope::test::DesktopTest)
#include "desktop_test.moc"
