#include "core/generate/restart.h"
#include "core/trace/describe.h"
#include "tests/support/fixtures.h"

namespace genscope::test {

class TraceTest : public QObject {
    Q_OBJECT

    ScratchFolder folder_;

    Path changedCopy(const char* sql) const {
        Path copy = folder_.path() / "changed.gstrace";
        Run("nemotron-h", {{.ids = {5, 6, 7}}}).trace().exportTo(copy);
        Database(copy, Database::Mode::Create).executeScript(sql);
        return copy;
    }

private Q_SLOTS:
    void aStepIsReadAsItWasWritten() {
        const Answers answers("nemotron-h");
        Run run("nemotron-h", {answers.ids(0, {0, 4}), answers.embeddings(1, {0, 2}, 1)}, {.sampling = {.topK = 3}},
                {.devices = {"cpu:0", "cpu:1"}, .tensorParallel = 2});
        TraceReader follower = run.trace();
        for (const char* fault : {"", "full-positions-on-decode"}) {
            const StepRecord written = run.session.step({fault}).record;
            QVERIFY(follower.refresh());
            QCOMPARE(*follower.record(written.step), written);
        }
        QCOMPARE(follower.model(), run.session.model().info);
        QCOMPARE(follower.segments()[1].segment, answers.embeddings(1, {0, 2}, 1));
    }

    void aStepDoesNotGrowWithTheContext() {
        const Run run("gemma3", {{.ids = {5}}}, {.maxNewTokens = 60});
        const Database database(run.path, Database::Mode::ReadUntrusted);
        Query sizes = database.query(
            "SELECT max(length(info) + length(floats)) - min(length(info) + length(floats)) FROM details WHERE id > 1");
        QVERIFY(sizes.next());
        QVERIFY(sizes.integer(0) < 64);
    }

    /// Made by tests/core/trace/samples/README.md's command when the format was released, and never again.
    void formatVersion1StillOpensWhole() {
        const TraceReader trace(Path(GENSCOPE_TEST_SOURCES) / "core/trace/samples/version-1.gstrace");
        QCOMPARE(trace.model().name, "built-in demo");
        QCOMPARE(trace.segments().size(), 3);
        QCOMPARE(trace.segments()[0].segment.embeddings.shape, (Shape{1, 96}));
        QCOMPARE(trace.segments()[1].segment.text, "Once upon a time,");
        QCOMPARE(trace.steps().size(), 4);
        QCOMPARE(trace.steps()[0].origins, (std::vector<std::string>{"eppppp", "___ppp"}));
        QCOMPARE(textOf(chosenByRow(trace.steps())[0], [&](int64_t id) { return trace.piece(0, id); }), " Mia went to");
        const auto step = trace.record(1);
        QCOMPARE(step->layers[3].shards[1].kv->shape, (Shape{2, 1, 7, 24}));
        QCOMPARE(step->layers[0].shards[0].state->norm.shape, (Shape{2, 8}));
        QCOMPARE(step->layers[0].shards[0].state->before, trace.record(0)->layers[0].shards[0].state->after);
        QVERIFY(!step->transfers.empty());
        QCOMPARE(trace.record(3)->error->layer, 3);
        QCOMPARE(summaryOf(checkTrace(trace)), "device-mismatch@3 step-failed@3<device-mismatch");
        QVERIFY(!reproduce(trace, loadModel("", trace.session().load)).first);
    }

    void damageIsRefusedByName_data() {
        QTest::addColumn<QString>("sql");
        QTest::addColumn<QString>("says");
        QTest::newRow("later version") << "PRAGMA user_version = 2" << "format version 2";
        QTest::newRow("gap") << "DELETE FROM steps WHERE step = 2" << "lacks step 2";
        QTest::newRow("too long") << "UPDATE steps SET step = 1e15 WHERE step = 2" << "too many for the";
        QTest::newRow("size") << "UPDATE steps SET fed = 1000000000" << "out of range";
        QTest::newRow("floats") << "UPDATE details SET floats = x'00'" << "outside its blob";
        QTest::newRow("json") << "UPDATE details SET info = '{\"layers\": [{\"layer\": 99}]}'" << "out of range";
        QTest::newRow("view") << "DROP TABLE models; CREATE VIEW models AS SELECT 0 AS id, '{}' AS info" << "damaged";
    }

    void damageIsRefusedByName() {
        QFETCH(const QString, sql);
        QFETCH(const QString, says);
        const Path copy = changedCopy(qPrintable(sql));
        const QString refusal = refusalOf([&] { checkTrace(TraceReader(copy)); });
        QVERIFY_HOLDS(refusal, "changed.gstrace");
        QVERIFY_HOLDS(refusal, says);
        remove(copy);
    }

    void anExportReplacesNothingButATrace() {
        const Path notes = folder_.path() / "notes.gstrace";
        replaceFile(notes, {"my notes"});
        QVERIFY_HOLDS(refusalOf([&] { Run("gpt2", {{.ids = {5}}}).trace().exportTo(notes); }), "not a trace");
        QCOMPARE(bytesOf(notes), "my notes");
    }

    void goingOnWithOtherRoundingIsNoFinding() {
        for (const std::string dtype : {"float32", "bfloat16"}) {
            const Run run("mamba2", {{.ids = {5, 9, 7}}}, {.maxNewTokens = 4, .ignoreEos = true}, {dtype});
            const Path path = folder_.path() / "adopted.gstrace";
            Session session(loadModel(checkpoint("mamba2"), {"float32"}), {.ignoreEos = true}, path);
            session.adopt(run.path);
            session.goTo({0, 1});
            const auto isJoin = [&] { return !session.step().record.layers[0].shards[0].state->rebuilt.empty(); };
            QCOMPARE(isJoin(), dtype == "bfloat16");
            QVERIFY(!isJoin());
            const Verdict verdict = checkTrace(TraceReader(path, 1));
            QCOMPARE(summaryOf(verdict), "");
            QVERIFY(!verdict.unchecked.contains("state-continuity"));

            session.goTo({0, 1});
            session.step({"", {"zero-state layer=0"}});
            QCOMPARE(summaryOf(checkTrace(TraceReader(path, 2))), "state-continuity@2");
        }
    }

    void anExportFollowsALink() {
        const Path real = folder_.path() / "real.gstrace";
        const Path link = folder_.path() / "link.gstrace";
        Run("gpt2", {{.ids = {5}}}, {.maxNewTokens = 1}).trace().exportTo(real);
        create_symlink(real, link);
        Run("gpt2", {{.ids = {5}}}, {.maxNewTokens = 2, .ignoreEos = true}).trace().exportTo(link);
        QVERIFY(is_symlink(link));
        QCOMPARE(TraceReader(real).steps().size(), 2);
    }
};

}  // namespace genscope::test

QTEST_GUILESS_MAIN(genscope::test::TraceTest)
#include "trace_test.moc"
