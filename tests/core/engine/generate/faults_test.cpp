#include "core/engine/generate/reference.h"
#include "core/engine/generate/restart.h"
#include "core/trace/copy.h"
#include "tests/support/fixtures.h"

namespace genscope::test {
namespace {

enum class Input : std::uint8_t { Ids, Mixed, OneRow, Padded };

struct SetUp {
    const char* model;
    Input input = Input::Ids;
    RunOptions run;
    LoadOptions load;

    std::unique_ptr<Run> with(const std::string& fault) const {
        const Answers answers(model);
        std::vector<Segment> inputs{answers.ids(0, {0, 9})};
        if (input == Input::Mixed) inputs.push_back(answers.embeddings(0, {9, 11}));
        if (input == Input::OneRow) inputs = {answers.embeddings(2, {0, 1})};
        if (input == Input::Padded) inputs.push_back(answers.ids(1, {0, 4}, 1));
        return std::make_unique<Run>(model, inputs, run, load, Tampering{fault});
    }
};

struct Case {
    const char* fault;
    int step;
    SetUp awake;
    std::optional<SetUp> dormant;
};

const std::vector<Case>& cases() {
    const RunOptions chunked{.prefillChunk = 4};
    const RunOptions fixed{.cache = "static"};
    const LoadOptions sharded{.devices = {"cpu:0", "cpu:1"}, .tp = 2};
    const LoadOptions mlpOnly{
        .devices = {"cpu:0", "cpu:1"}, .tp = 2, .tpPlan = {{"up_proj", "colwise"}, {"down_proj", "rowwise"}}};
    static const std::vector<Case> all{
        {"refeed-single-embedding", 1, {"gpt2", Input::OneRow}, SetUp{"gpt2", Input::Mixed}},
        {"prefill-positions-from-ids", 0, {"nemotron-h", Input::Mixed}, SetUp{"nemotron-h"}},
        {"prefill-positions-from-ids", 0, {"mamba", Input::OneRow}},
        {"full-positions-on-decode", 1, {"gemma3", Input::Ids, fixed}, SetUp{"gemma3", Input::Ids, {.cache = "none"}}},
        {"nested-mask-on-host", 0, {"gemma3", Input::Ids, {}, {.devices = {"cpu:0", "cpu:1"}}}, SetUp{"gemma3"}},
        {"cache-heads-ignore-plan",
         0,
         {"mistral", Input::Ids, fixed, mlpOnly},
         SetUp{"qwen3", Input::Ids, fixed, sharded}},
        {"slice-wrong-axis", 1, {"qwen3-vl", Input::Padded}, SetUp{"llama"}},
        {"inputs-mutated-in-place", 0, {"llama"}},
        {"decode-shape-frozen", 0, {"mamba2"}, SetUp{"mamba2", Input::Ids, {.prefillChunk = 1}}},
        {"positions-count-padding", 0, {"gpt2", Input::Padded}, SetUp{"llama", Input::Padded}},
        {"mask-aligned-top-left", 1, {"gemma3", Input::Padded, chunked}, SetUp{"gemma3", Input::Padded}},
        {"window-off-by-one",
         1,
         {"mistral", Input::Ids, chunked},
         SetUp{"mistral", Input::OneRow, {.maxNewTokens = 5}}},
        {"state-dropped-between-chunks", 1, {"mamba", Input::Ids, chunked}, SetUp{"mamba"}},
        {"embeddings-never-injected", 0, {"llama", Input::Mixed}, SetUp{"llama"}},
        {"padding-mask-only-at-prefill", 1, {"gemma3", Input::Padded}, SetUp{"gemma3"}},
        {"padding-enters-state", 0, {"nemotron-h", Input::Padded, chunked}, SetUp{"nemotron-h"}},
    };
    return all;
}

Verdict checkWithoutNames(const TraceReader& trace) {
    Checker checker;
    for (const StepOutline& step : trace.steps()) {
        auto record = std::make_shared<StepRecord>(*trace.record(step.step));
        record->fault.clear();
        checker.add(record, trace.model(), segmentsBefore(trace, step.step), trace.requests(),
                    [&](int64_t id) { return trace.piece(0, id); });
    }
    return checker.verdict(trace, {});
}

}  // namespace

class FaultsTest : public QObject {
    Q_OBJECT

private Q_SLOTS:
    void eachIsCaughtFromTheEvidence_data() {
        QTest::addColumn<int>("index");
        for (int index = 0; index < std::ssize(cases()); ++index)
            QTest::addRow("%s in %s", cases()[index].fault, cases()[index].awake.model) << index;
    }

    void eachIsCaughtFromTheEvidence() {
        QFETCH(const int, index);
        const Case& tried = cases()[index];
        const auto broken = tried.awake.with(tried.fault);
        const auto clean = tried.awake.with("");
        const Verdict verdict = checkTrace(broken->trace());
        QCOMPARE(summaryOf(verdict).section(' ', 0, 0),
                 QString("%1@%2").arg(faultNamed(tried.fault).caughtBy).arg(tried.step));
        QVERIFY2(std::ranges::count(verdict.findings, "", &Finding::follows) == 1, qPrintable(summaryOf(verdict)));
        QCOMPARE(checkWithoutNames(broken->trace()), verdict);
        QVERIFY(largestDifference(broken->logits, clean->logits) > 1e-3);
        QVERIFY(compareTraces(clean->trace(), broken->trace()).first);
        const auto model = loadModel(checkpoint(tried.awake.model), broken->trace().session().load);
        QVERIFY(!reproduce(broken->trace(), model).first);
        if (!tried.dormant) return;
        const auto dormant = tried.dormant->with(tried.fault);
        QCOMPARE(summaryOf(checkTrace(dormant->trace())), "");
        QVERIFY(largestDifference(dormant->logits, tried.dormant->with("")->logits) < 1e-4);
    }

    void aFailedStepLeavesTheCacheAsItWas() {
        int failures = 0;
        for (const Case& tried : cases()) {
            const auto run = tried.awake.with(tried.fault);
            if (!run->trace().steps().back().failed) continue;
            ++failures;
            while (!run->session.loop().finished()) {
                const StepResult result = run->session.step();
                QVERIFY2(!result.record.failed, tried.fault);
                std::ranges::copy(result.logits, std::back_inserter(run->logits));
            }
            QVERIFY2(largestDifference(run->logits, tried.awake.with("")->logits) < 1e-5, tried.fault);
        }
        QCOMPARE(failures, 7);
    }

    void anUnslicedRestartNeedsARestart() {
        const auto run = SetUp{"nemotron-h"}.with("unsliced-restart");
        QCOMPARE(summaryOf(checkTrace(run->trace())), "");
        run->session.loop().append({{.ids = {5, 6}}});
        for (int step = 0; step < 3; ++step) run->session.step({"unsliced-restart"});
        QCOMPARE(run->trace().steps()[6].fed, 9 + 6 + 2);
        QCOMPARE(summaryOf(checkWithoutNames(run->trace())), "input-continuity@6");
    }

    void aNewTurnTakenForDecodeNeedsARestart() {
        const auto run = SetUp{"llama"}.with("new-turn-taken-for-decode");
        QCOMPARE(summaryOf(checkTrace(run->trace())), "");
        run->session.loop().append({{.ids = {5, 6}}});
        run->session.step({"new-turn-taken-for-decode"});
        const Verdict verdict = checkWithoutNames(run->trace());
        QCOMPARE(summaryOf(verdict), "input-continuity@6");
        QVERIFY_HOLDS(messageOf(verdict.findings[0]).c_str(), "but 3 were waiting");
    }

    void aDroppedTemperatureNeedsSampling() {
        const SetUp sampled{"llama", Input::Ids, {.sampling = {.temperature = 0.1}}};
        QCOMPARE(summaryOf(checkWithoutNames(sampled.with("temperature-dropped")->trace())), "generation-settings@0");
        QCOMPARE(summaryOf(checkTrace(sampled.with("")->trace())), "");
        QCOMPARE(summaryOf(checkTrace(SetUp{"llama"}.with("temperature-dropped")->trace())), "");
    }

    void aRuleThatKeepsFiringIsOneFinding() {
        const Verdict verdict = checkTrace(SetUp{"gpt2", Input::OneRow}.with("refeed-single-embedding")->trace());
        QCOMPARE(verdict.findings.size(), 1);
        QCOMPARE(verdict.findings[0].lastStep, 5);
        QVERIFY_HOLDS(messageOf(verdict.findings[0]).c_str(), "Step 1 fed embedding row 0 again");
    }

    void editsAreJudgedLikeAnyStep_data() {
        QTest::addColumn<QString>("model");
        QTest::addColumn<QString>("edit");
        QTest::addColumn<QString>("findings");
        QTest::newRow("shift") << "llama" << "shift-position by=3"
                               << "position-continuity@6 reference-mismatch@6<position-continuity";
        QTest::newRow("repeat") << "gpt2" << "repeat-position"
                                << "position-continuity@6 reference-mismatch@6<position-continuity";
        QTest::newRow("hide") << "llama" << "hide-key slot=2" << "mask-causality@6 reference-mismatch@6<mask-causality";
        QTest::newRow("reveal") << "mistral" << "reveal-key slot=9"
                                << "mask-causality@6 reference-mismatch@6<mask-causality";
        QTest::newRow("state") << "mamba2" << "zero-state layer=1 head=2"
                               << "state-continuity@6 reference-mismatch@6<state-continuity";
        QTest::newRow("slot") << "llama" << "zero-slot layer=1 slot=3" << "reference-mismatch@6";
        QTest::newRow("device") << "llama" << "leave-input input=position_ids"
                                << "device-mismatch@6 step-failed@6<device-mismatch";
        QTest::newRow("ids") << "gpt2" << "leave-input input=input_ids"
                             << "device-mismatch@6 step-failed@6<device-mismatch";
    }

    void editsAreJudgedLikeAnyStep() {
        QFETCH(const QString, model);
        QFETCH(const QString, edit);
        const std::string name = model.toStdString();
        const auto run = SetUp{name.c_str()}.with("");
        run->session.step({"", {edit.toStdString()}});
        const auto gaps = measureAgainstReference(run->trace(), loadModel(checkpoint(name), {}));
        QTEST(summaryOf(checkTrace(run->trace(), gaps)), "findings");
    }

    void aBadEditChangesNothing() {
        const auto run = SetUp{"nemotron-h"}.with("");
        QVERIFY_HOLDS(refusalOf([&] { run->session.step({"", {"zero-state layer=0", "hide-key slot=99"}}); }),
                      "slot 99");
        QVERIFY_HOLDS(refusalOf([&] { run->session.step({"", {"hide-key"}}); }), "slot=VALUE");
        run->session.step();
        QCOMPARE(summaryOf(checkTrace(run->trace())), "");
    }
};

}  // namespace genscope::test

QTEST_GUILESS_MAIN(genscope::test::FaultsTest)
#include "faults_test.moc"
