#include "core/check/diff.h"
#include "core/io/embeddings.h"
#include "core/io/model_folder.h"
#include "core/io/npy.h"
#include "tests/ui/driver.h"
#include "ui/panels/timeline_panel.h"
#include "ui/panels/token_strip.h"
#include "ui/state/lessons.h"
#include "ui/state/session_store.h"
#include "ui/widgets/banner.h"
#include "ui/widgets/plot_library.h"
#include "ui/widgets/theme.h"

namespace genscope::test {

using ui::Ink;

/// Time travel, what if, comparing, breakpoints, drilling down, the workbench, lessons and desktop habits.
class DebuggingTest : public QObject {
    Q_OBJECT

    /// Sets fields of the next dialog by name, and accepts it.
    static void fillIn(Driver& user, const std::vector<std::pair<QString, QString>>& fields) {
        user.onDialog([fields](QDialog& dialog) {
            for (const auto& [name, value] : fields) {
                if (auto* box = dialog.findChild<QComboBox*>(name))
                    box->setCurrentIndex(box->findText(value, Qt::MatchContains));
                if (auto* box = dialog.findChild<QCheckBox*>(name)) box->click();
                if (auto* field = dialog.findChild<QLineEdit*>(name)) field->setText(value);
            }
            dialog.accept();
        });
    }

    static void answer(Driver& user, const QString& text) {
        user.onDialog([text](QDialog& dialog) {
            dynamic_cast<QInputDialog&>(dialog).setTextValue(text);
            dialog.accept();
        });
    }

    static void pressButton(Driver& user, const QString& text) {
        for (QPushButton* button : user.window.findChildren<QPushButton*>()) {
            if (button->text() == text && button->isVisible()) QTest::mouseClick(button, Qt::LeftButton);
        }
        user.settle();
    }

    static const Segment& waiting(Driver& user, size_t index) {
        return *user.window.debugger().inputs().blocks().at(index);
    }

private Q_SLOTS:
    void scrubbingMovesEveryView() {
        Driver user;
        user.press(Qt::Key_F10, 5);
        auto* timeline = user.in<ui::Timeline>("timeline");
        QTest::mouseClick(timeline, Qt::LeftButton, {}, {timeline->xOf(2), 15});
        user.settle();
        QCOMPARE(user.chart("cache").selected[0].y, ui::only(2));
        QCOMPARE(user.chart("masks").selected[0].y, ui::only(6));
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
        const Comparison comparison = compareTraces(fresh.trace(), *user.moment().trace);
        QVERIFY(!comparison.first && comparison.onlyInA == 0);

        user.trigger("compareView");
        QVERIFY_HOLDS(user.window.findChild<QLabel*>("divergence")->text(), "step 5, position 9, layer 0");
        QVERIFY_HOLDS(user.tableText("compare"), "9| kitchen| garden|");
        const ui::Chart& map = user.in<ui::ChartView>("compare")->chart();
        QCOMPARE(map.selected[0].x, ui::only(9));
        QVERIFY(std::isnan(map.heat.values.values[8]) && map.heat.values.values[9] > 0.1);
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
        QCOMPARE(user.window.findChild<QLabel*>("divergence")->text(), "The two agree over 7 positions.");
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
        fillIn(user, {{"editKind", "Hide a key"}, {"slot", "2"}});
        user.press(Qt::CTRL | Qt::Key_I);
        QCOMPARE(user.moment().trace->branch(), 1);
        QCOMPARE(summaryOf(*user.moment().verdict), "mask-causality@2");
        QCOMPARE(user.chart("masks").inkAt(2, 6), Ink::Wrong);
        fillIn(user, {{"editKind", "Zero one slot"}, {"slot", "99"}});
        user.press(Qt::CTRL | Qt::Key_I);
        QVERIFY_HOLDS(user.banner(), "no key at that slot");
        fillIn(user, {{"editKind", "Zero one head"}});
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
        fillIn(user, {{field, value}});
        user.press(Qt::Key_F9);
        user.press(Qt::Key_F5);
        QTEST(static_cast<int>(user.moment().step()), "step");
        QVERIFY_HOLDS(user.news(), "Stopped at step");
    }

    void pointingAtATokenLightsItEverywhere() {
        Driver user;
        user.press(Qt::Key_F10, 3);
        auto* strip = user.in<ui::TokenStrip>("tokens");
        const QPointF point = strip->pointOf(0, 5);
        QMouseEvent move(QEvent::MouseMove, point, point, Qt::NoButton, Qt::NoButton, Qt::NoModifier);
        QApplication::sendEvent(strip->viewport(), &move);
        QCOMPARE(user.view("cache")->lit().at(0).x, ui::only(5));
        QCOMPARE(user.view("masks")->lit().at(0).x, ui::only(5));
        QCOMPARE(user.view("masks")->lit().at(1).y, ui::only(5));
        QCOMPARE(user.view("state", 1)->lit().at(0).x, ui::only(1));
    }

    void aViewZoomsCopiesAndSavesFromTheKeyboard() {
        Driver user;
        user.press(Qt::Key_F10, 2);
        user.press(Qt::CTRL | Qt::Key_3);
        const QCPAxis* axis = user.view("state")->plot()->xAxis;
        const QCPRange whole = axis->range();
        user.press(Qt::Key_Plus);
        user.press(Qt::Key_Right);
        QVERIFY(axis->range().size() < whole.size() && axis->range().center() > whole.center());
        user.press(Qt::Key_0);
        QCOMPARE(axis->range(), whole);
        user.press(Qt::CTRL | Qt::Key_C);
        QVERIFY(QApplication::clipboard()->image().width() > 300);
        user.onFileDialog(user.folder.path() / "norms.npy");
        user.press(Qt::Key_S);
        QCOMPARE(readEmbeddings({user.folder.path() / "norms.npy"}, 8).embeddings, user.chart("state").heat.values);
        user.onFileDialog(user.folder.path() / "norms.csv");
        user.press(Qt::Key_S);
        QVERIFY(bytesOf(user.folder.path() / "norms.csv").starts_with("layer,head,norm\n0,0,"));
    }

    void theRealNumbersAgreeWithTheTraceAndCanBePinned() {
        Driver user;
        user.press(Qt::Key_F10, 4);
        user.press(Qt::SHIFT | Qt::Key_F10, 2);
        user.click(user.view("state"), 3, 1);
        user.trigger("numbersView");
        const auto& weights = user.chart("numbers").heat.values;
        QCOMPARE(weights.shape, (Shape{1, 6}));
        QVERIFY(std::abs(std::accumulate(weights.values.begin(), weights.values.end(), 0.0) - 1) < 1e-5);
        user.pick("numbersKind", "lens");
        QCOMPARE(user.chart("numbers").cellText(0, 9), " went");
        user.pick("numbersKind", "convolution");
        QCOMPARE(user.chart("numbers").heat.values.shape, (Shape{3, 192}));
        user.pick("numbersKind", "SSM state");
        const FloatArray state = user.chart("numbers").heat.values;
        const double norm =
            std::sqrt(std::inner_product(state.values.begin(), state.values.end(), state.values.begin(), 0.0));
        QVERIFY(std::abs(norm / user.moment().record->layers[2].shards[0].state->norm.values[3] - 1) < 1e-4);
        pressButton(user, "Pin");
        user.press(Qt::ALT | Qt::Key_End);
        user.press(Qt::Key_F10);
        QCOMPARE(user.tokens(), "Once upon a time, Mia went to the[ garden]");

        user.moment().trace->exportTo(user.folder.path() / "pinned.gstrace");
        user.drop({user.folder.path() / "pinned.gstrace"});
        QVERIFY_HOLDS(user.chart("numbers").whyEmpty.c_str(), "need the model");
        user.press(Qt::SHIFT | Qt::Key_F10, 3);
        QCOMPARE(user.chart("numbers").heat.values, state);
    }

    void theInspectorSaysWhatChanged() {
        Driver user;
        user.trigger("addSea");
        user.press(Qt::Key_F10, 2);
        user.trigger("inspectorView");
        QVERIFY_HOLDS(user.tableText("inspector"), "attention_mask.full_attention|[1, 1, 2]|runs|cpu:0|was [1, 1, 1]|");
        QVERIFY_HOLDS(user.tableText("inspector"), "inputs_embeds||||no longer given");
    }

    void theWorkbenchShowsAndReshapesRowsBeforeTheyAreFed() {
        Driver user;
        user.type("Once upon <audio> a time,");
        user.drop({demoModelFolder() / "space.npy"});
        QVERIFY_HOLDS(user.window.findChild<QComboBox*>("tensor")->currentText(), "[8, 96]");
        QCOMPARE(user.in<QTreeWidget>("workbench")->topLevelItemCount(), 8);
        user.window.findChild<QSpinBox*>("firstRow")->setValue(2);
        user.window.findChild<QSpinBox*>("lastRow")->setValue(4);
        user.window.findChild<QCheckBox*>("matchLength")->click();
        user.window.findChild<QDoubleSpinBox*>("factor")->setValue(2);
        user.settle();
        QCOMPARE(user.tableText("workbench").count("|2.00|"), 3);
        user.press(Qt::CTRL | Qt::Key_Z);
        QCOMPARE(user.tableText("workbench").count("|1.00|"), 3);
        answer(user, " <audio>");
        user.trigger("inPlaceOf");
        user.press(Qt::Key_F10);
        QVERIFY(user.tokens().startsWith("Once uponE0E1E2 a time,"));
        QCOMPARE(user.chart("masks").inkAt(0, 7), Ink::Visible);
    }

    void aPrefixCanBeMadeMovedAndSaved() {
        Driver user;
        user.type("One morning,");
        answer(user, " Tom went");
        user.trigger("fromText");
        QVERIFY_HOLDS(user.tableText("workbench"), "\" Tom\" 1.00");
        user.onFileDialog(user.folder.path() / "made.npy");
        user.trigger("saveEmbeddings");
        QCOMPARE(readEmbeddings({user.folder.path() / "made.npy"}, 96).embeddings, waiting(user, 1).embeddings);
        user.onDialog([](QDialog& dialog) { dialog.accept(); });
        user.trigger("fromNoise");
        user.in<QListWidget>("input")->setFocus();
        user.in<QListWidget>("input")->setCurrentRow(2);
        user.press(Qt::CTRL | Qt::Key_Up, 2);
        QCOMPARE(waiting(user, 0).source, "noise");
        user.press(Qt::Key_Delete);
        user.press(Qt::Key_F10);
        QCOMPARE(user.tokens(), "One morning,E0E1[ to]");
    }

    void anAmbiguousFileOffersItsKeys() {
        Driver user;
        user.drop({checkpoint("llama")});
        answer(user, "video");
        user.drop({fixture("embedding_files/refused/e-video.safetensors")});
        QVERIFY(waiting(user, 0).source.ends_with(":video"));
        user.pick("tensor", ":audio");
        QVERIFY(waiting(user, 0).source.ends_with(":audio"));
    }

    void everyFaultHasALessonWithABrokenAndAFixedBranch() {
        Driver user;
        QCOMPARE(ui::allLessons().size(), allFaults().size());
        for (const Fault& fault : allFaults()) {
            user.trigger(fault.name);
            QCOMPARE(user.banner().count(QRegularExpression(R"(\.( |$))")), 3);
            QVERIFY2(summaryOf(*user.moment().verdict).startsWith(fault.caughtBy), fault.name);
            QCOMPARE(user.moment().step(), user.moment().verdict->findings[0].step);
            pressButton(user, "Fixed");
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
        QVERIFY(user.window.minimumSizeHint().width() <= 1366 && user.window.minimumSizeHint().height() <= 700);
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

    void aCrashedSessionIsOfferedOnce() {
        const Driver user;
        // Named for a process that cannot exist.
        const Path crashed = ui::sessions::newTracePath("demo").parent_path() / "then demo.99999999.gstrace";
        Run("", {{.ids = {5}}}).trace().exportTo(crashed);
        ui::sessions::markInUse(crashed, true);
        ui::MainWindow window;
        QVERIFY_HOLDS(window.findChild<ui::Banner*>()->message(), "did not close");
        window.findChild<ui::Banner*>()->findChildren<QPushButton*>().back()->click();
        QTRY_COMPARE(window.debugger().document().stepCount(), 6);
        QVERIFY(!ui::MainWindow().findChild<ui::Banner*>()->message().contains("did not close"));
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
        const ui::Chart& placement = user.chart("placement");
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

QTEST_MAIN(genscope::test::DebuggingTest)
#include "debugging_test.moc"
