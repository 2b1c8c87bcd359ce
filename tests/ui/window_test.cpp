#include <QApplication>
#include <QClipboard>
#include <QMessageBox>
#include <QPlainTextEdit>
#include <QPushButton>
#include <QTreeWidget>

#include "core/charts/chart.h"
#include "core/io/model_folder.h"
#include "core/io/npy.h"
#include "tests/ui/driver.h"
#include "ui/panels/token_strip.h"

namespace genscope::test {

/// The main job, from end to end.
class WindowTest : public QObject {
    Q_OBJECT

    /// After two embedding rows and three ids of the answers' first sequence, and two more steps.
    static void checkViews(Driver& user, const Answers& answers) {
        QCOMPARE(user.moment().step(), 2);
        QVERIFY(user.tokens().startsWith(
            QString("E0E1#%1#%2#%3").arg(answers.id(0, 2)).arg(answers.id(0, 3)).arg(answers.id(0, 4))));

        const Chart& cache = user.chart("cache");
        QCOMPARE(cache.inkAt(1, 0), Ink::Embedding);
        QCOMPARE(cache.inkAt(4, 0), Ink::Prompt);
        QCOMPARE(cache.inkAt(5, 0), std::nullopt);
        QCOMPARE(cache.inkAt(5, 2), Ink::Held);
        QCOMPARE(cache.inkAt(6, 2), Ink::Generated);
        QCOMPARE(cache.cellText(6, 2), "6");
        QVERIFY_HOLDS(user.hover(user.view("cache"), 1, 0), "step 0, slot 1: fed an embedding row at position 1");

        const Chart& mask = user.chart("masks");
        for (int64_t query = 0; query < 5; ++query) {
            for (int64_t key = 0; key < 5; ++key)
                QCOMPARE(mask.inkAt(key, query), key <= query ? Ink::Visible : Ink::Hidden);
        }
        QVERIFY_HOLDS(user.hover(user.view("masks"), 3, 6), "It sees 0–6");

        const FloatArray& norms = user.chart("state").heat.values;
        QCOMPARE(norms.shape, (Shape{2, 4}));
        QCOMPARE(norms.values[4 + 1], user.moment().record->layers[3].shards[0].state->norm.values[1]);
        QVERIFY(norms.values[4 + 1] > 0);
        user.click(user.view("state"), 1, 1);
        QCOMPARE(user.chart("state", 1).series[0].x, (std::vector<double>{0, 1, 2}));
        QCOMPARE(user.chart("state", 1).series[0].y[2], user.chart("state").heat.values.values[4 + 1]);

        const Chart& placement = user.chart("placement");
        QCOMPARE(placement.inkAt(0, 1), Ink::Recurrent);
        QCOMPARE(placement.inkAt(2, 1), Ink::Attention);
        QCOMPARE(placement.inkAt(1, 2), std::nullopt);
        QVERIFY_HOLDS(user.hover(user.view("placement"), 2, 2), "[1, 2, 7, 8]");
        QVERIFY_HOLDS(user.tableText("model"), "2  attention");

        user.press(Qt::SHIFT | Qt::Key_F10, 2);
        const auto logits = answers.logits(0, 4);
        const auto best = std::ranges::max_element(logits);
        const QString likeliest = user.tableText("next").section('\n', 0, 0);
        QVERIFY2(likeliest.startsWith(QString("#%1|").arg(best - logits.begin())) &&
                     likeliest.endsWith(QString::number(*best, 'f', 2) + "|"),
                 qPrintable(likeliest));
    }

private Q_SLOTS:
    void dropStepExportAndReopenWithoutTheModel() {
        const ScratchFolder files;
        const Path model = files.path() / "my model é";
        const Path trace = files.path() / "bug.gstrace";
        const Answers answers("nemotron-h");
        copy(Path(checkpoint("nemotron-h")), model);
        writeNpy(files.path() / "prefix.npy", answers.embeddings(0, {0, 2}).embeddings);
        {
            Driver user;
            user.pick("devices", "cpu:0");
            user.drop({model / "config.json"});
            QVERIFY_HOLDS(user.window.windowTitle(), "my model é");
            user.drop({files.path() / "prefix.npy"});
            user.type(QString("%1, %2, %3").arg(answers.id(0, 2)).arg(answers.id(0, 3)).arg(answers.id(0, 4)));
            user.press(Qt::Key_F10, 3);
            checkViews(user, answers);
            user.onFileDialog(trace);
            user.press(Qt::CTRL | Qt::Key_S);
            QVERIFY(!user.window.isWindowModified());
        }
        remove_all(model);
        Driver stranger;
        stranger.drop({trace});
        checkViews(stranger, answers);
        stranger.press(Qt::Key_F10, 3);
        QVERIFY_HOLDS(stranger.banner(), "needs its model");
        QCOMPARE(stranger.stepCount(), 3);
    }

    void theDemoWritesSentencesAndItsPromptsSteerIt() {
        Driver user;
        user.press(Qt::Key_F5);
        QVERIFY_HOLDS(user.tokens(), "Once upon a time, Mia went to the garden. Bees hummed in the roses.");
        QVERIFY_HOLDS(user.news(), "ended");
        user.press(Qt::CTRL | Qt::Key_R);
        QCOMPARE(user.stepCount(), 0);
        user.trigger("addSpace");
        user.press(Qt::Key_F5);
        QVERIFY_HOLDS(user.tokens(), "went to the moon.");
    }

    void embeddingsCanBeInjectedBetweenSteps() {
        Driver user;
        user.press(Qt::Key_F10, 2);
        user.drop({demoModelFolder() / "sea.npy"});
        user.press(Qt::Key_F5);
        QVERIFY_HOLDS(user.tokens(), "Mia wentE0 to the sea.");
        QCOMPARE(user.chart("cache").inkAt(7, 2), Ink::Embedding);
        QCOMPARE(summaryOf(*user.moment().verdict), "");
    }

    void aBadFileIsNamedAndTheSessionStays() {
        Driver user;
        user.press(Qt::Key_F10, 2);
        const Path broken = user.folder.path() / "<b>broken";
        create_directory(broken);
        replaceFile(broken / "config.json", {"{"});
        replaceFile(user.folder.path() / "cut.gstrace", {bytesOf(user.moment().trace->path()).substr(0, 300)});
        for (const Path& file : {broken, user.folder.path() / "cut.gstrace", fixture("embedding_files/clean.npy")}) {
            user.drop({file});
            QVERIFY_HOLDS(user.banner(), file.filename().c_str());
        }
        QVERIFY_HOLDS(user.banner(), "32 wide");
        user.press(Qt::Key_F10);
        QCOMPARE(user.tokens(), "Once upon a time, Mia went[ to]");
    }

    void aCancelledLoadKeepsWhatWasOpen() {
        Driver user;
        user.press(Qt::Key_F10);
        // Holds the worker until the user cancels, as a large model would.
        user.window.debugger().worker().start("Waiting", [](const Progress& progress) -> ui::Worker::Completion {
            while (true) progress(0.5);
        });
        user.window.debugger().openModel(checkpoint("gpt2"));
        user.press(Qt::Key_Escape);
        QCOMPARE(user.news(), "Cancelled.");
        QCOMPARE(user.moment().model().name, "built-in demo");
        QCOMPARE(user.stepCount(), 1);
    }

    void pauseStopsARunAndStepGoesOn() {
        Driver user;
        user.configure([](LoadOptions&, RunOptions& run) { run = {.maxNewTokens = 1000000, .ignoreEos = true}; });
        user.window.findChild<QAction*>("run")->trigger();
        QTRY_VERIFY_WITH_TIMEOUT(user.stepCount() > 3, 60000);
        user.press(Qt::Key_F6);
        const int64_t paused = user.stepCount();
        QCOMPARE(user.moment().step(), paused - 1);
        user.press(Qt::Key_F10);
        QCOMPARE(user.stepCount(), paused + 1);
    }

    void aViewWithNothingToShowSaysWhy() {
        Driver user;
        QVERIFY_HOLDS(user.chart("cache").whyEmpty.c_str(), "Press Step");
        user.drop({checkpoint("gpt2")});
        user.press(Qt::Key_F10);
        QVERIFY_HOLDS(user.chart("state").whyEmpty.c_str(), "gpt2 has no recurrent layers");
    }

    void masksRingsAndPaddingAreToldApart() {
        Driver user;
        user.drop({checkpoint("gemma3")});
        user.pick("cache", "static");
        user.window.debugger().inputs().reset({{.ids = {5, 6, 7, 8, 9, 10}}, {.row = 1, .ids = {5, 6, 7}}});
        user.press(Qt::Key_F10, 2);
        user.press(Qt::ALT | Qt::Key_PageDown);
        const Chart& full = user.chart("masks", 0);
        QCOMPARE(full.inkAt(2, 6), Ink::Padding);
        QCOMPARE(full.inkAt(3, 6), Ink::Visible);
        QCOMPARE(full.inkAt(7, 6), Ink::Unwritten);
        user.press(Qt::ALT | Qt::Key_PageUp);
        QCOMPARE(user.chart("masks", 0).inkAt(2, 6), Ink::Visible);
        QCOMPARE(user.chart("masks", 1).inkAt(2, 6), Ink::Hidden);
        QCOMPARE(user.chart("masks", 1).inkAt(3, 6), Ink::Visible);
        // Layer 0 slides over four keys, so position 6 takes the place of position 2.
        QCOMPARE(user.chart("cache").inkAt(2, 1), Ink::Generated);
        QCOMPARE(user.chart("cache").cellText(2, 1), "6");
        user.press(Qt::ALT | Qt::Key_Down);
        QCOMPARE(user.chart("cache").inkAt(6, 1), Ink::Generated);
        QCOMPARE(user.chart("cache").inkAt(7, 1), Ink::Unwritten);
    }

    void shardsAndTransfersAreShown() {
        Driver user;
        user.pick("devices", "sharded");
        user.press(Qt::Key_F10);
        const Chart& placement = user.chart("placement");
        QVERIFY_HOLDS(placement.captions[1].text.c_str(), "cpu:1 (simulated");
        QCOMPARE(placement.cellText(3, 2), "1×5");
        QCOMPARE(placement.cellText(3, 6), "1×5");
        QVERIFY(!placement.arrows.empty());
        QVERIFY_HOLDS(user.hover(user.view("placement"), 3, 7), "all-reduce");
    }

    void aSavedTraceGoesOnFromAnyStep() {
        const Run saved("", {{.kind = Segment::Kind::Text, .text = "Once upon a time,"}});
        Driver user;
        user.drop({saved.path});
        user.press(Qt::ALT | Qt::Key_Home);
        user.type(" went to the kitchen.");
        user.press(Qt::Key_F10);
        QCOMPARE(user.tokens(), "Once upon a time, Mia went to the kitchen.[ Soup]");
        QCOMPARE(user.moment().trace->branches().size(), 2);
        QCOMPARE(saved.trace().branches().size(), 1);
    }

    void aFindingLeadsToItsStepAndShowsWhatWasExpected() {
        Driver user;
        user.configure([](LoadOptions&, RunOptions& run) { run.prefillChunk = 3; });
        user.pick("fault", "mask-aligned-top-left");
        user.press(Qt::Key_F10, 4);
        QVERIFY_HOLDS(user.tableText("findings"), "mask-causality\nstep 1, layer 3");
        user.click(user.in<QTreeWidget>("findings"), 0);
        QCOMPARE(std::pair(user.moment().step(), user.moment().layer), std::pair(int64_t{1}, int64_t{3}));
        const Chart& mask = user.chart("masks");
        QCOMPARE(mask.inkAt(0, 3), Ink::Visible);
        QCOMPARE(mask.inkAt(3, 3), Ink::Wrong);
        QCOMPARE(std::ranges::count(mask.patches, Patch{{0, 4}, {3, 4}, Ink::Expected}), 1);
    }

    void afterAFailedStepTheFaultCanBeSwitchedOff() {
        Driver user;
        user.pick("fault", "full-positions-on-decode");
        user.press(Qt::Key_F5);
        QVERIFY_HOLDS(user.news(), "Step 1 failed");
        QCOMPARE(user.chart("cache").problem, "position-count: expected 1 position, got 6");
        QCOMPARE(user.in<QTreeWidget>("findings")->topLevelItemCount(), 1);
        QVERIFY_HOLDS(user.tableText("findings"), "step-failed");
        user.pick("fault", "none");
        user.press(Qt::Key_F10, 2);
        QCOMPARE(user.tokens(), "Once upon a time, Mia went[ to]");
    }

    void whatWasNotJudgedStandsUnderTheFindings() {
        Driver user;
        const Path trace = user.folder.path() / "recorded.gstrace";
        std::filesystem::copy_file(Path(GENSCOPE_TEST_SOURCES) / "core/trace/samples/version-2-recorded.gstrace",
                                   trace);
        user.drop({trace});
        QVERIFY_HOLDS(user.tableText("findings"), "position-continuity");
        QVERIFY(user.in<QPlainTextEdit>("findings")->isVisible());
        QVERIFY_HOLDS(user.in<QPlainTextEdit>("findings")->toPlainText(), "not checked [mask-causality]");
        QVERIFY2(!user.tokens().contains("[#33]"), qPrintable(user.tokens()));
    }

    void requestsShowWhereACachePartsAndBeamsTheirOwnHistories() {
        Driver user;
        const Path trace = user.folder.path() / "requests.gstrace";
        std::filesystem::copy_file(Path(GENSCOPE_TEST_SOURCES) / "core/trace/samples/version-2-requests.gstrace",
                                   trace);
        user.drop({trace});
        ui::Document& document = user.window.debugger().document();
        for (const int64_t step : {2, 3, 5}) {
            document.selectStep(step);
            user.settle();
            const auto& paragraphs = user.window.findChild<ui::TokenStrip*>()->flow().paragraphs();
            for (int64_t row = 0; row < 3; ++row) {
                std::vector<int64_t> shown;
                for (const Chip& chip : paragraphs.at(row).chips) shown.push_back(chip.id);
                QCOMPARE(shown, user.moment().record->rowRecords[row].recent);
            }
        }
        document.selectStep(9);
        user.trigger("requestsView");
        QVERIFY_HOLDS(user.tableText("requests"), "parts at 2");
        QVERIFY_HOLDS(user.tableText("requests"), "Due: token 94. Found: token 42.");
        QVERIFY_HOLDS(user.tableText("requests"), "at its token limit");
        document.selectStep(12);
        user.settle();
        const Chart cross = maskCharts(user.moment()).back();
        QCOMPARE(cross.x.label, "position in the source");
        document.selection().setRow(1);
        user.settle();
        QCOMPARE(maskCharts(user.moment()).back().inkAt(4, 0), Ink::Wrong);
    }

    void exportWritesAReportWithPictures() {
        Driver user;
        user.press(Qt::Key_F10, 2);
        user.onFileDialog(user.folder.path() / "report.zip", "pictures");
        QVERIFY_HOLDS(user.passOnReport("export"), "the prompt and the output of request 0");
        QVERIFY(bytesOf(user.folder.path() / "report.zip").find("placement.png") != std::string::npos);
        user.onFileDialog(user.folder.path() / "quiet.md", "Redacted bug report (");
        QVERIFY_HOLDS(user.passOnReport("export"), "are left out");
        QVERIFY(bytesOf(user.folder.path() / "quiet.md").find("Once upon") == std::string::npos);
    }

    void aReportThatIsNotAgreedToGoesNowhere() {
        Driver user;
        user.press(Qt::Key_F10);
        QApplication::clipboard()->setText("mine");
        bool wasAsked = false;
        user.onDialog([&](QDialog& dialog) {
            wasAsked = true;
            dialog.reject();
        });
        user.trigger("copyReport");
        QTRY_VERIFY(wasAsked);
        QCOMPARE(QApplication::clipboard()->text(), "mine");
    }

    void aReportsZipOpensAtItsBranchAndFindingsLeadToOtherBranches() {
        Driver user;
        user.press(Qt::Key_F10, 3);
        user.window.debugger().document().selectStep(1);
        user.window.debugger().stepper().setFault("full-positions-on-decode");
        user.press(Qt::Key_F10);
        QCOMPARE(user.moment().trace->branch(), 1);
        user.window.debugger().showBranch(0);
        user.settle();
        QVERIFY(user.moment().verdict->findings.empty());
        QVERIFY_HOLDS(user.tableText("findings"), "branch 1, step 2");

        const Path zip = user.folder.path() / "bug.zip";
        user.onFileDialog(zip, "pictures");
        user.passOnReport("export");
        user.click(user.in<QTreeWidget>("findings"), 0);
        QCOMPARE(user.moment().trace->branch(), 1);
        QCOMPARE(user.moment().step(), 2);

        user.window.debugger().openModel("");
        user.drop({zip});
        QCOMPARE(user.moment().trace->path().filename(), "bug.zip");
        QCOMPARE(user.moment().trace->branch(), 1);
        QCOMPARE(user.moment().step(), 2);
    }

    void closingAsksAboutAnUnsavedTrace() {
        Driver user;
        user.press(Qt::Key_F10);
        user.onDialog([](QDialog& dialog) { dynamic_cast<QMessageBox&>(dialog).button(QMessageBox::Cancel)->click(); });
        QVERIFY(!user.window.close());
        user.onDialog([](QDialog& dialog) { dynamic_cast<QMessageBox&>(dialog).button(QMessageBox::Close)->click(); });
        QVERIFY(user.window.close());
    }
};

}  // namespace genscope::test

QTEST_MAIN(genscope::test::WindowTest)

#include "window_test.moc"
