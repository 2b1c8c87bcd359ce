#include <QLineEdit>
#include <QPlainTextEdit>
#include <QSpinBox>
#include <QTextBlock>
#include <QTreeWidget>
#include <fstream>
#include <numeric>

#include "tests/ui/llama_answers.h"
#include "ui/panels/tensor_panel.h"
#include "ui/widgets/chart_view.h"
#include "ui/widgets/histogram.h"
#include "ui/window/docks.h"

namespace genscope::test {
namespace {

constexpr const char* kMlp = "model.layers.1.mlp";
constexpr float kRounding = 1e-4F;

/// Its third step takes the root of a negative number, and its fifth fails.
constexpr const char* kPort = R"(import sys, torch, tokenizers
from torch import nn
class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.up = nn.Linear(8, 8)
    def forward(self, x):
        floor = torch.ones(8)
        floor[5] = 4.5 - x.shape[1]
        return x + self.up(x) * floor.sqrt()[: 8 if x.shape[1] < 7 else 3]
class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.table, self.layers, self.head = nn.Embedding(4, 8), nn.ModuleList([Block(), Block()]), nn.Linear(8, 4)
    def forward(self, ids):
        x = self.table(ids)
        for layer in self.layers:
            x = layer(x)
        return self.head(x)
def once(net, ids):
    return net(ids)[:, -1:].argmax(-1)
def main(words="<b>red</b> green blue"):
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel({"<b>red</b>": 0, "green": 1, "blue": 2, "?": 3}, "?"))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    net, ids = Net(), torch.tensor([tokenizer.encode(words).ids])
    for turn in range(9):
        ids = torch.cat([ids, once(net, ids)], 1)
main()
)";

ui::TensorPanel& viewerOf(Driver& user) {
    return dynamic_cast<ui::TensorPanel&>(*user.open("tensor"));
}

/// As the heat map has them.
const std::vector<float>& drawn(Driver& user) {
    return viewerOf(user).view()->chart().heat.values.values;
}

QString partOf(Driver& user) {
    return QString::fromStdString(user.window.debugger().document().selection().part());
}

void goToMlp(Driver& user) {
    user.press(Qt::Key_F11);
    user.choose("inside", "layers.1");
    user.choose("inside", "mlp");
}

std::vector<float> less(std::vector<float> a, const std::vector<float>& b) {
    std::ranges::transform(a, b, a.begin(), std::minus());
    return a;
}

}  // namespace

/// Stepping into a layer, and the viewer of tensors.
class InsideTest : public QObject {
    Q_OBJECT

    LlamaAnswers answers_;

private Q_SLOTS:
    void stepsInToTheTensorsOfTransformers_data() { LlamaAnswers::addRunners(); }
    void stepsInToTheTensorsOfTransformers() {
        QFETCH(QString, runner);
        Driver user;
        answers_.run(user, runner);
        const auto* docks = user.window.findChild<ui::Docks*>();
        const ui::Workspace home = docks->workspace();
        user.press(Qt::Key_F11);
        QCOMPARE(docks->workspace(), ui::Workspace::Inside);
        QCOMPARE(partOf(user), "model.layers.0");
        user.press(Qt::Key_F11);
        QCOMPARE(partOf(user), "model.layers.0.input_layernorm");
        user.choose("inside", "mlp");
        user.press(Qt::ALT | Qt::Key_Down);
        QCOMPARE(partOf(user), kMlp);
        QVERIFY(largestDifference(drawn(user), answers_["mlp3"]) < kRounding);
        user.choose("inside", "up_proj");
        QVERIFY_HOLDS(user.markedLine(), runner == "engine" ? "up_(" : "self.up_proj(x)");
        user.press(Qt::SHIFT | Qt::Key_F11);
        QCOMPARE(partOf(user), kMlp);

        user.pick("tensorMinus", "the step before");
        QVERIFY(largestDifference(drawn(user), less(answers_["mlp3"], answers_["mlp2"])) < kRounding);
        user.pick("tensorMinus", "its own");
        user.press(Qt::ALT | Qt::Key_Home);
        QCOMPARE(partOf(user), kMlp);
        QCOMPARE(viewerOf(user).view()->chart().whyEmpty, "");
        QVERIFY(largestDifference(drawn(user), answers_["mlp0"]) < kRounding);
        user.onFileDialog(user.folder.path() / "mlp.npy");
        user.push("saveTensor");
        const FloatArray saved = readArray(user.folder.path() / "mlp.npy");
        QCOMPARE(saved.shape, (Shape{1, 6, std::ssize(answers_["mlp1"])}));
        QVERIFY(largestDifference(saved.values, answers_["mlp0"]) < kRounding);

        user.press(Qt::SHIFT | Qt::Key_F11, 2);
        QCOMPARE(docks->workspace(), home);
        QCOMPARE(user.banner(), "");
        QCOMPARE(summaryOf(*user.moment().verdict), "");
    }

    void slicesAlongNamedAxesAndGivesExactValues() {
        Driver user;
        answers_.run(user);
        user.press(Qt::Key_F11);
        user.choose("inside", "keys");
        const FloatArray whole = viewerOf(user).tensor()->whole();
        const int64_t heads = whole.shape[1];
        const int64_t channels = whole.shape[3];
        const auto at = [&](int64_t head, int64_t slot, int64_t channel) {
            return whole.values[(((head * 9) + slot) * channels) + channel];
        };
        QCOMPARE(whole.shape[2], 9);
        user.window.findChild<QSpinBox*>("headIndex")->setValue(1);
        user.settle();
        QCOMPARE(drawn(user)[(4 * channels) + 2], at(1, 4, 2));
        const QString readout = user.hover(viewerOf(user).view(), 2, 4);
        QVERIFY_HOLDS(readout, "slot 4");
        QCOMPARE(readout.section('\n', -1).section(' ', -1).toFloat(), at(1, 4, 2));

        user.pick("axisAcross", "head");
        user.window.findChild<QSpinBox*>("channelIndex")->setValue(3);
        user.settle();
        QCOMPARE(viewerOf(user).view()->chart().heat.values.shape, (Shape{9, heads}));
        QCOMPARE(drawn(user)[(7 * heads) + 1], at(1, 7, 3));
        const TensorFigures& figures = user.in<ui::Histogram>("tensor")->figures();
        QCOMPARE(std::reduce(figures.counts.begin(), figures.counts.end()), std::ssize(whole.values));
        QCOMPARE(figures.most, std::ranges::max(whole.values));
    }

    void subtractsAnotherBranchRunOrFileAndPatchesOneIn() {
        Driver user;
        answers_.run(user);
        goToMlp(user);
        user.push("keepBaseline");
        user.fillIn({{"editKind", "Silence a part"}});
        user.press(Qt::CTRL | Qt::Key_I);
        QCOMPARE(user.window.debugger().place(), (Place{1, 3}));
        const std::vector<float> zeros(drawn(user).size());
        QCOMPARE(drawn(user), zeros);
        user.pick("tensorMinus", "branch 0");
        QVERIFY(largestDifference(drawn(user), less(zeros, answers_["mlp3"])) < kRounding);

        user.pick("tensorMinus", "its own");
        user.fillIn({{"editKind", "Patch"}, {"from", "branch 0"}});
        user.press(Qt::CTRL | Qt::Key_I);
        QCOMPARE(user.window.debugger().place(), (Place{2, 3}));
        QVERIFY(largestDifference(drawn(user), answers_["mlp3"]) < kRounding);
        user.fillIn({{"editKind", "steering"}, {"from", "baseline"}, {"scale", "-1"}});
        user.press(Qt::CTRL | Qt::Key_I);
        QCOMPARE(user.window.debugger().place(), (Place{3, 3}));
        QVERIFY(largestDifference(drawn(user), zeros) < kRounding);

        user.press(Qt::CTRL | Qt::Key_R);
        user.press(Qt::Key_F10, 2);
        user.pick("tensorMinus", "the baseline");
        QVERIFY(largestDifference(drawn(user), less(answers_["mlp1"], answers_["mlp3"])) < kRounding);
        user.onFileDialog(answers_.file("mlp2"));
        user.pick("tensorMinus", "a file");
        QVERIFY(largestDifference(drawn(user), less(answers_["mlp1"], answers_["mlp2"])) < kRounding);
    }

    void aWatchedTensorFollowsTheStepsAndAPinnedOneTravels() {
        Driver user;
        answers_.run(user);
        goToMlp(user);
        user.push("watchTensor");
        for (const char* name : {"mlp3", "mlp2"}) {
            const std::vector<float> due = answers_[name];
            const double norm = std::sqrt(std::inner_product(due.begin(), due.end(), due.begin(), 0.0));
            QVERIFY(std::abs(user.tableText("watch").section('|', 1, 1).toDouble() - norm) < 1e-3 * norm);
            user.press(Qt::ALT | Qt::Key_Left);
        }
        user.push("pinTensor");
        user.onFileDialog(user.folder.path() / "report.zip", "pictures");
        user.passOnReport("export");

        user.window.debugger().openModel("");
        user.drop({user.folder.path() / "report.zip"});
        user.window.debugger().document().selectStep(1);
        user.trigger("insideWorkspace");
        user.choose("inside", kMlp);
        QVERIFY(!user.window.debugger().isLive());
        QVERIFY(largestDifference(drawn(user), answers_["mlp1"]) < kRounding);
    }

    void runStopsAtANormOrAProbability() {
        Driver user;
        user.fillIn({{"probability", "0.5"}});
        user.press(Qt::Key_F9);
        for (int stop = 0; stop < 2; ++stop) {
            const int64_t from = user.stepCount();
            user.press(Qt::Key_F5);
            QVERIFY_HOLDS(user.news(), "probability");
            for (int64_t step = from; step < user.stepCount(); ++step) {
                const float chosen = user.moment().trace->recordOrStandIn(step)->rowRecords[0].top.probabilities[0];
                QCOMPARE(chosen < 0.5, step == user.stepCount() - 1);
            }
        }
        const int64_t before = user.stepCount();
        user.fillIn({{"probability", ""}, {"layerNorm", "1e-3"}});
        user.press(Qt::Key_F9);
        user.press(Qt::Key_F5);
        QCOMPARE(user.stepCount(), before + 1);
        QVERIFY_HOLDS(user.news(), "norm");
    }

    void aScriptIsRestartedWithTheChecksThatWereLeftOut() {
        Driver user;
        user.fillIn({{"verifies", {}}});
        user.drop({answers_.script()});
        user.press(Qt::Key_F5);
        const auto* unjudged = user.window.findChild<QPlainTextEdit*>("unjudged");
        QVERIFY_HOLDS(unjudged->toPlainText(), "not checked [reference-mismatch]");
        user.push("checkMore");
        user.press(Qt::Key_F5);
        QCOMPARE(user.stepCount(), 4);
        QVERIFY(!unjudged->toPlainText().contains("not checked [reference-mismatch]"));
    }

    void aPortShowsItsCallersItsFirstNanAndItsFailure() {
        Driver user;
        std::ofstream(user.folder.path() / "port.py") << kPort;
        user.fillIn({});
        user.drop({user.folder.path() / "port.py"});
        user.press(Qt::Key_F10, 3);
        QVERIFY_HOLDS(user.tokens(), "<b>red</b>");
        user.press(Qt::ALT | Qt::Key_Left);
        user.choose("stack", "main");
        QVERIFY_HOLDS(user.markedLine(), "27 ids = torch.cat([ids, once(net, ids)], 1)");
        QVERIFY_HOLDS(user.tableText("stack"), "turn|1|");
        QVERIFY_HOLDS(user.tableText("stack"), "words|'<b>red</b> green blue'|");
        QVERIFY(!user.in<QPlainTextEdit>("source")->document()->findBlockByNumber(25).layout()->formats().empty());
        user.choose("stack", "ids");
        QCOMPARE(drawn(user).size(), 4);
        QCOMPARE(drawn(user)[2], 2);

        user.press(Qt::ALT | Qt::Key_Right);
        user.press(Qt::Key_F11);
        user.push("firstNonFinite");
        QCOMPARE(partOf(user), "layers.0/sqrt");
        QVERIFY_HOLDS(user.markedLine(), "10 return x + self.up(x) * floor.sqrt()");
        QVERIFY_HOLDS(user.label("tensorFigures"), "1 NaN");
        user.push("goToNonFinite");
        QVERIFY(std::isnan(drawn(user)[5]));
        QVERIFY(user.tableText("stack").startsWith("Block.forward|port.py:10|"));
        QVERIFY_HOLDS(user.tableText("stack"), "Net.forward|port.py:18|");
        user.choose("stack", "floor");
        QCOMPARE(drawn(user), (std::vector<float>{1, 1, 1, 1, 1, -0.5, 1, 1}));
        auto* source = user.in<QPlainTextEdit>("source");
        source->setTextCursor(QTextCursor(source->document()->findBlockByNumber(7)));
        user.push("stepInAtLine");
        QCOMPARE(partOf(user), "layers.0/ones");

        user.press(Qt::Key_F10, 2);
        QVERIFY(user.moment().record->failed);
        QVERIFY_HOLDS(user.tableText("inside"), "up|[1, 7, 8]|");
        user.trigger("stackView");
        QVERIFY_HOLDS(user.tableText("stack"), "floor|float32 [8]");
    }
};

}  // namespace genscope::test

QTEST_MAIN(genscope::test::InsideTest)
#include "inside_test.moc"
