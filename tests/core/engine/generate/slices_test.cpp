#include <random>

#include "core/trace/codec.h"
#include "tests/support/fixtures.h"

namespace genscope::test {
namespace {

/// Takes out of a record all that rounding, or the order of its inputs, can change, and returns the figures.
std::vector<float> takeFigures(StepRecord& record) {
    std::vector<float> figures;
    const auto take = [&](std::vector<float>& values) {
        std::ranges::copy(std::exchange(values, {}), std::back_inserter(figures));
    };
    const std::vector<InputRecord> inputs = record.inputs;
    std::ranges::sort(record.inputs, {}, [](const InputRecord& input) { return std::pair(input.path, input.device); });
    for (LayerRecord& layer : record.layers) {
        take(layer.projection.values);
        take(layer.norm.values);
        for (ShardRecord& shard : layer.shards) {
            for (int64_t& input : shard.inputs)
                input = std::ranges::find(record.inputs, inputs[input]) - record.inputs.begin();
            if (!shard.state) continue;
            take(shard.state->norm.values);
            take(shard.state->change.values);
            shard.state->before.clear();
            shard.state->after.clear();
        }
    }
    for (RowRecord& row : record.rowRecords) {
        take(row.top.logits);
        row.top = {};
    }
    return figures;
}

void compareRecords(StepRecord sliced, StepRecord whole) {
    const std::vector<float> got = takeFigures(sliced), due = takeFigures(whole);
    QCOMPARE(got.size(), due.size());
    for (size_t at = 0; at < due.size(); ++at) QVERIFY(std::abs(got[at] - due[at]) <= 1e-3 * (1 + std::abs(due[at])));
    QCOMPARE(QString::fromStdString(codec::encode(sliced).json), QString::fromStdString(codec::encode(whole).json));
    sliced.seconds = whole.seconds;
    QVERIFY(sliced == whole);
}

/// Two sessions that are given the same, of which one slices its steps.
struct Twins {
    Twins(const std::shared_ptr<const LoadedModel>& model, const RunOptions& options, int64_t sliceLength)
        : sliced(model, options, folder.path() / "sliced.gstrace"), whole(model, options) {
        sliced.loop().setSliceLength(sliceLength);
    }

    void append(const Segment& segment) {
        sliced.loop().append({segment});
        whole.loop().append({segment});
    }

    void step() {
        const StepResult got = sliced.step(), due = whole.step();
        QVERIFY(got.record.failed || largestDifference(got.logits, due.logits) < 1e-3);
        compareRecords(got.record, due.record);
    }

    Verdict verdict() const { return checkTrace(TraceReader(folder.path() / "sliced.gstrace")); }

    ScratchFolder folder;
    Session sliced, whole;
};

}  // namespace

class SlicesTest : public QObject {
    Q_OBJECT

private Q_SLOTS:
    void slicesLeaveTheRecordAndTheCacheOfOnePass_data() { addFamilies(); }
    void slicesLeaveTheRecordAndTheCacheOfOnePass() {
        QFETCH(const QString, name);
        const Answers answers(name.toStdString());
        const std::vector<LoadOptions> placements{
            {"float32", {"cpu:0"}}, {"float32", {"cpu:0", "cpu:1"}}, {"float32", {"cpu:0", "cpu:1"}, 2}};
        for (unsigned seed = 0; seed < 6; ++seed) {
            std::mt19937 random(seed);
            const auto draw = [&](int64_t least, int64_t most) {
                return least + static_cast<int64_t>(random() % (most - least + 1));
            };
            const RunOptions options{
                .cache = seed % 2 == 0 ? "dynamic" : "static", .maxCacheLen = 48, .ignoreEos = true};
            Twins twins(loadModel(checkpoint(name.toStdString()), placements[seed % 3]), options, draw(1, 5));
            const int64_t rows = draw(1, 3);
            for (int64_t row = 0; row < rows; ++row) twins.append(answers.embeddings(row, {0, draw(6, 14)}, row));
            twins.step();
            twins.step();
            // The same length for each row, so that this goes on from the cache.
            for (int64_t row = 0; row < rows; ++row) twins.append({.row = row, .ids = {3, 9, 4, 7, 5, 8, 6, 2, 9, 3}});
            twins.step();
            twins.step();
            QCOMPARE(summaryOf(twins.verdict()), "");
        }
    }

    void aStepThatFailsInALaterSliceLeavesTheCacheAsItWas_data() { addFamilies(); }
    void aStepThatFailsInALaterSliceLeavesTheCacheAsItWas() {
        QFETCH(const QString, name);
        RunOptions options{.cache = "static", .maxCacheLen = 16, .ignoreEos = true};
        Twins twins(loadModel(checkpoint(name.toStdString()), {"float32", {"cpu:0"}}), options, 3);
        twins.append({.ids = {3, 9, 4, 7, 5}});
        twins.step();
        twins.append({.ids = std::vector<int64_t>(14, 6)});
        int layersBegun = 0;
        const int laterSlice = 2 * static_cast<int>(twins.whole.model().info.layers.size()) + 1;
        QVERIFY_THROWS_EXCEPTION(Cancelled, twins.sliced.step({}, [&](double) {
            if (layersBegun++ == laterSlice) throw Cancelled();
        }));
        QCOMPARE(twins.sliced.loop().cache().length(), 5);
        twins.step();  // too long for a cache of keys

        options.maxCacheLen = 32;
        twins.sliced.loop().setOptions(options);
        twins.whole.loop().setOptions(options);
        twins.step();
        twins.step();
        const bool attends = hasLayerTaking(twins.whole.model().info, kFullAttention) ||
                             hasLayerTaking(twins.whole.model().info, kSlidingAttention);
        QCOMPARE(summaryOf(twins.verdict()), attends ? "cache-overflow@1 step-failed@1<cache-overflow" : "");
    }
};

}  // namespace genscope::test

QTEST_GUILESS_MAIN(genscope::test::SlicesTest)
#include "slices_test.moc"
