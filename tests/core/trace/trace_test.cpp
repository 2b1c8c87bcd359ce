#include <QProcess>

#include "core/engine/generate/restart.h"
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
                {.devices = {"cpu:0", "cpu:1"}, .tp = 2});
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
        QCOMPARE(textOf(chosenByRow(trace.steps().all())[0], [&](int64_t id) { return trace.piece(0, id); }),
                 " Mia went to");
        const auto step = trace.record(1);
        QCOMPARE(step->layers[3].shards[1].kv->shape, (Shape{2, 1, 7, 24}));
        QCOMPARE(step->layers[0].shards[0].state->norm.shape, (Shape{2, 8}));
        QCOMPARE(step->layers[0].shards[0].state->before, trace.record(0)->layers[0].shards[0].state->after);
        QVERIFY(!step->transfers.empty());
        QCOMPARE(trace.record(3)->error->layer, 3);
        QCOMPARE(summaryOf(checkTrace(trace)), "device-mismatch@3 step-failed@3<device-mismatch");
        QVERIFY(!reproduce(trace, loadModel("", trace.session().load)).first);
    }

    /// Its beams, packed row and tree of drafts were rectangles, which the reader turns into sequences.
    void aRecordingOfFormat1GetsItsSequences() {
        const Path path = Path(GENSCOPE_TEST_SOURCES) / "core/trace/samples/version-1-recorded.gstrace";
        const std::string before = bytesOf(path);
        const TraceReader trace(path);
        const auto partsOf = [&](int64_t step) {
            std::vector<std::pair<int64_t, int64_t>> parts;
            for (const SequenceRecord& each : trace.record(step)->sequences) parts.emplace_back(each.past, each.fed);
            return parts;
        };
        using Parts = std::vector<std::pair<int64_t, int64_t>>;
        QCOMPARE(partsOf(1), (Parts{{5, 1}, {5, 1}}));
        QCOMPARE(partsOf(4), (Parts{{0, 2}, {0, 3}}));
        QCOMPARE(partsOf(6), (Parts{{5, 2}, {6, 1}}));
        QCOMPARE(slotsSeen(trace.record(6)->masks[0], 0, 2), (Runs{{0, 7}}));
        QCOMPARE(trace.requests().at(0).prompts.at(0).ids, (std::vector<int64_t>{5, 17, 4, 8, 23}));
        const Verdict verdict = checkTrace(trace);
        QCOMPARE(summaryOf(verdict), "position-continuity@9 reference-mismatch@9<position-continuity");
        QCOMPARE(verdict.complete, std::nullopt);
        QCOMPARE(bytesOf(path), before);
    }

    void formatVersion2StillOpensWhole() {
        const Path samples = Path(GENSCOPE_TEST_SOURCES) / "core/trace/samples";
        const TraceReader trace(samples / "version-2.gstrace");
        QCOMPARE(trace.isComplete(), true);
        QCOMPARE(trace.requests().size(), 2);
        QCOMPARE(trace.requests()[0].prompts[0].digests, std::vector{trace.record(0)->embeddings[0].digest});
        QCOMPARE(summaryOf(checkTrace(trace)), "device-mismatch@3 step-failed@3<device-mismatch");
        QVERIFY(!compareTraces(trace, TraceReader(samples / "version-1.gstrace")).first);

        const TraceReader recorded(samples / "version-2-recorded.gstrace");
        QCOMPARE(recorded.record(1)->sequences[0].past, 6);
        QCOMPARE(recorded.record(1)->masks[0].reads.at(0).written, (Runs{{3, 4}}));
        QCOMPARE(recorded.attachments<ReferenceOutput>().size(), 7);
        QVERIFY(summaryOf(checkTrace(recorded)).startsWith("position-continuity@1"));
    }

    void damageIsRefusedByName_data() {
        QTest::addColumn<QString>("sql");
        QTest::addColumn<QString>("says");
        QTest::newRow("later version") << "PRAGMA user_version = 3" << "format version 3";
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

    void oneDamagedStepCostsNoOther_data() {
        QTest::addColumn<QString>("sql");
        QTest::addColumn<QString>("says");
        QTest::newRow("gap") << "DELETE FROM steps WHERE step = 2" << "lacks step 2";
        QTest::newRow("outline") << R"(UPDATE steps SET origins = '[""]' WHERE step = 2)" << "out of range";
        QTest::newRow("columns") << "UPDATE steps SET origins = '[]' WHERE step = 2" << "the columns of a batch";
        QTest::newRow("details") << "UPDATE details SET info = '{' WHERE id = 3" << "damaged";
        QTest::newRow("sequences") << "UPDATE details SET info = json_set(info, '$.sequences[0].fed', 9) WHERE id = 3"
                                   << "a sequence's place";
    }

    void oneDamagedStepCostsNoOther() {
        QFETCH(const QString, sql);
        QFETCH(const QString, says);
        const Path copy = changedCopy(qPrintable(sql));
        const TraceReader trace(copy);
        QVERIFY_HOLDS(refusalOf([&] { trace.record(2); }), says);
        QCOMPARE(trace.record(3)->past, 5);
        const Verdict verdict = checkTrace(trace);
        QCOMPARE(summaryOf(verdict), "");
        QCOMPARE(verdict.complete, false);
        QVERIFY_HOLDS(verdict.remarks.at(0).c_str(), "step 2 was left out");
        QVERIFY_HOLDS(describeNoFindings(verdict, 6).c_str(), "not everything was checked");
        remove(copy);
    }

    /// Over a fork, and steps that are damaged in each way.
    void aScanGivesWhatSingleReadsGive() {
        Run run("mamba2", {{.ids = {5, 6}}}, {.maxNewTokens = 400, .ignoreEos = true});
        run.session.goTo({0, 250});
        for (int count = 0; count < 20; ++count) run.session.step();
        const Path copy = folder_.path() / "long.gstrace";
        run.trace().exportTo(copy);
        Database(copy, Database::Mode::Create)
            .executeScript(
                "DELETE FROM steps WHERE step = 7; DELETE FROM details WHERE id IN (30, 31);"
                "UPDATE steps SET origins = '[]' WHERE step = 50; UPDATE details SET info = '{' WHERE id = 70");
        for (const int64_t branch : {0, 1}) {
            const TraceReader trace(copy, branch);
            for (const Range steps : {Range{0, std::ssize(trace.steps())}, Range{7, 260}, Range{9, 10}, Range{9, 9}}) {
                std::vector<StepRecord> scanned;
                trace.scan(steps, [&](const auto& record) {
                    scanned.push_back(*record);
                    return true;
                });
                QCOMPARE(std::ssize(scanned), steps.size());
                for (int64_t step = steps.begin; step < steps.end; ++step)
                    QCOMPARE(scanned[step - steps.begin], *trace.recordOrStandIn(step));
            }
        }
    }

    void onlyATraceThatWasClosedIsComplete() {
        const Path copy = folder_.path() / "open.gstrace";
        const Path closed = folder_.path() / "closed.gstrace";
        const Run run("gpt2", {{.ids = {5}}}, {.maxNewTokens = 2});
        TraceReader trace = run.trace();
        trace.exportTo(copy);
        QCOMPARE(checkTrace(TraceReader(copy)).complete, false);
        trace.takeAsComplete();
        trace.exportTo(copy);
        QCOMPARE(checkTrace(TraceReader(copy)).complete, true);
        TraceWriter(closed, trace.session(), trace.model()).write(*trace.record(0));
        QCOMPARE(TraceReader(closed).isComplete(), true);
    }

    void theTraceOfASessionWhoseWriterIsGoneIsIncomplete() {
        const Path copy = folder_.path() / "left.gstrace";
        Run("gpt2", {{.ids = {5}}}).trace().exportTo(copy);
        TraceReader trace(copy);
        trace.takeAsComplete();
        QCOMPARE(trace.isComplete(), false);
    }

    void aQueryFromOutsideLeavesTheLogOfATraceThatItsWriterHasRead() {
        Run run("gpt2", {{.ids = {5}}});
        QVERIFY(isTraceFile(run.path));
        QCOMPARE(run.trace().steps().size(), 6);
        const char* query =
            "import sqlite3, sys; c = sqlite3.connect(sys.argv[1]); c.execute('SELECT * FROM steps').fetchall(); "
            "c.close()";
        QCOMPARE(QProcess::execute("python3", {"-c", query, run.path.c_str()}), 0);
        QVERIFY(exists(Path(run.path).concat("-wal")));
    }

    void aTraceThatIsBeingWrittenIsNotReplaced() {
        Run run("gpt2", {{.ids = {5}}});
        QVERIFY_HOLDS(refusalOf([&] { TraceWriter(run.path, {}, {}); }), "another run is writing it");
        QVERIFY_HOLDS(refusalOf([&] { Run("gpt2", {{.ids = {6}}}).trace().exportTo(run.path); }), "another run");
        run.session.step();
        QCOMPARE(run.trace().steps().size(), 7);
    }

    void aReaderKeepsToItsRunWhenAnotherTakesTheName() {
        const Path path = folder_.path() / "again.gstrace";
        const Run first("gpt2", {{.ids = {5}}});
        const Run second("gpt2", {{.ids = {6, 7}}});
        first.trace().exportTo(path);
        const TraceReader trace(path);
        TraceWriter writer(path, second.trace().session(), second.trace().model());
        for (const int64_t step : {0, 1, 2}) writer.write(*second.trace().record(step));
        QCOMPARE(*trace.record(2), *first.trace().record(2));
    }

    void eachInputToARowIsARequestOfItsBranch() {
        Run run("llama", {{.ids = {5, 6}}}, {.maxNewTokens = 2, .ignoreEos = true});
        const std::vector<int64_t> reply = chosenByRow(run.trace().steps().all())[0];
        run.session.loop().append({{.ids = {7}}});
        QCOMPARE(run.session.step().record.sequences[0].request, 1);
        run.session.goTo({0, 0});
        QCOMPARE(run.session.step().record.sequences[0].request, 0);
        const std::vector<Request> requests = run.trace().requests();
        QCOMPARE(requests.size(), 2);
        QCOMPARE(requests[1].step, 2);
        QCOMPARE(requests[1].prompts[0].ids, (std::vector<int64_t>{5, 6, reply[0], reply[1], 7}));
        QCOMPARE(requests[1].maxNewTokens, 2);
        QCOMPARE(TraceReader(run.path, 1).requests().size(), 1);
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
