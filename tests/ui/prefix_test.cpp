#include <QLineEdit>
#include <QTreeWidget>

#include "tests/ui/llama_answers.h"
#include "ui/widgets/chart_view.h"

namespace genscope::test {
namespace {

/// What the branches of the sweep's lines have chosen.
std::vector<float> sweptIn(Driver& user) {
    std::vector<float> tokens;
    const auto* table = user.in<QTreeWidget>("sweep");
    for (int line = 0; line < table->topLevelItemCount(); ++line) {
        const TraceReader trace(user.moment().trace->path(),
                                table->topLevelItem(line)->data(0, Qt::UserRole).toLongLong());
        for (int64_t step = 0; step < 4; ++step) tokens.push_back(static_cast<float>(trace.record(step)->chosen.at(0)));
    }
    return tokens;
}

}  // namespace

/// What a prefix did, against transformers' own attention and logits.
class PrefixTest : public QObject {
    Q_OBJECT

    LlamaAnswers answers_;

private Q_SLOTS:
    void showsItsHeadsItsEffectAndItsVariants_data() { LlamaAnswers::addRunners(); }
    void showsItsHeadsItsEffectAndItsVariants() {
        QFETCH(QString, runner);
        Driver user;
        answers_.run(user, runner, answers_.file("rows"));
        runner == "script" ? user.trigger("prefixWorkspace") : user.pressButton("Show What the Prefix Did");
        QCOMPARE(user.banner(), "");
        QVERIFY(largestDifference(user.chart("heads").heat.values.values, answers_["shares"]) < 1e-4);
        user.click(user.view("heads"), 2, 1);
        QCOMPARE(user.moment().layer, 1);
        QCOMPARE(user.moment().head, 2);

        user.push("measureEffect");
        const QStringList lines = user.tableText("effect").split('\n', Qt::SkipEmptyParts);
        std::vector<float> shown;
        for (const QString& line : lines) {
            for (const int cell : {-5, -4, -2})
                shown.push_back(line.section('|', cell, cell).remove('<').chopped(1).toFloat() / 100);
        }
        QVERIFY(largestDifference(shown, answers_["effect"]) <= 1e-3);  // they are shown to a tenth of a percent

        user.window.findChild<QLineEdit*>("scales")->setText("0.01, -2");
        user.push("sweepScales");
        QCOMPARE(sweptIn(user), answers_["swept"]);
        user.onFileDialog(answers_.file("other"));
        user.push("blendPrefixes");
        QCOMPARE(sweptIn(user), answers_["blended"]);
        QCOMPARE(user.window.debugger().place(), (Place{0, 3}));

        for (int branch = 0; branch < 9; ++branch) {
            user.window.debugger().showBranch(branch);
            user.settle();
            // The rows are larger than the model's own on purpose, so that they decide the output.
            QCOMPARE(summaryOf(*user.moment().verdict).remove("embedding-scale@0"), "");
        }
        QCOMPARE(user.banner(), "");
    }

    void whatIfSilencesARowOrAHead() {
        Driver user;
        answers_.run(user, "engine", answers_.file("rows"));
        user.trigger("prefixWorkspace");
        user.fillIn({{"editKind", "embedding row"}, {"index", "1"}});
        user.press(Qt::CTRL | Qt::Key_I);
        QCOMPARE(user.window.debugger().place(), (Place{1, 0}));
        QVERIFY(largestDifference(user.window.debugger().target()->logits().values, answers_["silenced"]) < 1e-4);

        user.click(user.view("heads"), 2, 1);
        user.fillIn({});
        user.push("silenceHead");
        QVERIFY_HOLDS(user.tableText("branches"), "silence-head layer=1 head=2");
    }

    void aReceivedTraceShowsItsEmbeddings() {
        Driver user;
        user.trigger("addSpace");
        user.press(Qt::Key_F10, 2);
        const QString own = user.tokens();
        user.onFileDialog(user.folder.path() / "sent.gstrace");
        user.trigger("export");
        user.window.debugger().openModel("");
        user.drop({user.folder.path() / "sent.gstrace"});
        QCOMPARE(user.tokens(), own);
        user.trigger("workbenchView");
        QCOMPARE(user.in<QTreeWidget>("workbench")->topLevelItemCount(), 8);
        user.trigger("masksView");
        QCOMPARE(user.chart("masks").x.tokensIn({3, 5}), (std::vector<std::string>{"E3", "E4"}));
    }
};

}  // namespace genscope::test

QTEST_MAIN(genscope::test::PrefixTest)
#include "prefix_test.moc"
