#include "core/io/embeddings.h"
#include "core/io/model_folder.h"
#include "tests/ui/driver.h"
#include "ui/panels/token_strip.h"
#include "ui/state/input_sheet.h"
#include "ui/widgets/plot_library.h"

namespace genscope::test {

/// Looking closer: the views, the real numbers, the inspector and the workbench.
class DrillDownTest : public QObject {
    Q_OBJECT

private Q_SLOTS:
    void pointingAtATokenLightsItEverywhere() {
        Driver user;
        user.press(Qt::Key_F10, 3);
        auto* strip = user.in<ui::TokenStrip>("tokens");
        const QPointF point = strip->pointOf(0, 5);
        QMouseEvent move(QEvent::MouseMove, point, point, Qt::NoButton, Qt::NoButton, Qt::NoModifier);
        QApplication::sendEvent(strip->viewport(), &move);
        QCOMPARE(user.view("cache")->lit().at(0).x, only(5));
        QCOMPARE(user.view("masks")->lit().at(0).x, only(5));
        QCOMPARE(user.view("masks")->lit().at(1).y, only(5));
        QCOMPARE(user.view("state", 1)->lit().at(0).x, only(1));
    }

    void aViewZoomsCopiesAndSavesFromTheKeyboard() {
        Driver user;
        user.press(Qt::Key_F10, 2);
        user.press(Qt::CTRL | Qt::Key_3);
        const QCPAxis* axis = user.view("state")->plot()->xAxis;
        const QCPRange whole = axis->range();
        user.press(Qt::Key_Plus);
        user.press(Qt::Key_Right, 2);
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
        user.pressButton("Pin");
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
        QVERIFY_HOLDS(user.tableText("inspector"),
                      "attention_mask.full_attention|layers 3, 6|[1, 1, 2]|runs|cpu:0|was [1, 1, 1]|");
        QVERIFY_HOLDS(user.tableText("inspector"), "inputs_embeds|the model||||no longer given");
        QVERIFY_HOLDS(user.tableText("inspector"), "hidden_states|layers 0–9|[1, 1, 96]|float32|cpu:0||");
        QCOMPARE(user.tableText("inspector").count("hidden_states"), 1);
    }

    void inputsThatShareANameAreNotTakenForOneAnother() {
        StepRecord before;
        before.inputs = {{"attention_mask", {1, 8}, "int64", "cpu:0"},
                         {"attention_mask", {1, 1, 1, 8}, "bool", "cpu:0"}};
        before.layers = {{.layer = 0, .shards = {{.inputs = {1}}}}};
        StepRecord step = before;
        for (const ui::InputLine& line : ui::inputSheet(step, &before)) QCOMPARE(line.change, "");
        step.inputs[1].shape.back() = 9;
        const auto lines = ui::inputSheet(step, &before);
        QCOMPARE(lines.size(), 2);
        QCOMPARE(lines[0].change, "");
        QCOMPARE(lines[1].change, "was [1, 1, 1, 8]");
    }

    void aTraceOpensAtItsFirstFinding() {
        Driver user;
        user.press(Qt::Key_F10, 3);
        user.pick("fault", "inputs-mutated");
        user.press(Qt::Key_F10, 4);
        user.drop({user.moment().trace->path()});
        QVERIFY(!user.window.debugger().isLive());
        QCOMPARE(user.moment().step(), 3);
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
        user.answer(" <audio>");
        user.trigger("inPlaceOf");
        user.press(Qt::Key_F10);
        QVERIFY(user.tokens().startsWith("Once uponE0E1E2 a time,"));
        QCOMPARE(user.chart("masks").inkAt(0, 7), Ink::Visible);
    }

    void theWorkbenchKeepsUpWithTypingAndKeepsAFedSegment() {
        Driver user;
        user.drop({demoModelFolder() / "space.npy"});
        user.window.findChild<QCheckBox*>("matchLength")->click();
        auto* factor = user.window.findChild<QDoubleSpinBox*>("factor");
        factor->selectAll();
        QTest::keyClicks(factor, "2.5");
        user.settle();
        QCOMPARE(user.tableText("workbench").count("|2.50|"), 8);
        // Undone before the nearest tokens of the change have been asked for.
        factor->setValue(4);
        user.window.debugger().inputs().undoStack().undo();
        user.settle();
        QCOMPARE(user.tableText("workbench").count("|2.50|\""), 8);

        const Segment segment = user.waiting(0);
        user.press(Qt::Key_F10);
        user.trigger("workbenchView");
        QCOMPARE(user.tableText("workbench").count("|2.50|\""), 8);
        QVERIFY(!factor->isEnabled());
        user.pressButton("Feed Again");
        QCOMPARE(user.waiting(0), segment);
        QVERIFY(factor->isEnabled() && factor->value() == 2.5);
        user.window.debugger().inputs().undoStack().undo();
        QCOMPARE(user.tableText("workbench"), "");
    }

    void aPrefixCanBeMadeMovedAndSaved() {
        Driver user;
        user.type("One morning,");
        user.answer(" Tom went");
        user.trigger("fromText");
        QVERIFY_HOLDS(user.tableText("workbench"), "\" Tom\" 1.00");
        user.onFileDialog(user.folder.path() / "made.npy");
        user.trigger("saveEmbeddings");
        QCOMPARE(readEmbeddings({user.folder.path() / "made.npy"}, 96).embeddings, user.waiting(1).embeddings);
        user.onDialog([](QDialog& dialog) { dialog.accept(); });
        user.trigger("fromNoise");
        user.in<QListWidget>("input")->setFocus();
        user.in<QListWidget>("input")->setCurrentRow(2);
        user.press(Qt::CTRL | Qt::Key_Up, 2);
        QCOMPARE(user.waiting(0).source, "noise");
        user.press(Qt::Key_Delete);
        user.press(Qt::Key_F10);
        QCOMPARE(user.tokens(), "One morning,E0E1[ to]");
    }

    void anAmbiguousFileOffersItsKeys() {
        Driver user;
        user.drop({checkpoint("llama")});
        user.answer("video");
        user.drop({fixture("embedding_files/refused/e-video.safetensors")});
        QVERIFY(user.waiting(0).source.ends_with(":video"));
        user.pick("tensor", ":audio");
        QVERIFY(user.waiting(0).source.ends_with(":audio"));
    }
};

}  // namespace genscope::test

QTEST_MAIN(genscope::test::DrillDownTest)
#include "drill_down_test.moc"
