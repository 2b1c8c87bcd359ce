#include <cmath>

#include "core/compare/diff.h"
#include "tests/support/fixtures.h"

namespace genscope::test {

/// What real runs set off without a fault.
class FindingsTest : public QObject {
    Q_OBJECT

    Answers answers_{"llama"};

private Q_SLOTS:
    void cacheOverflow() {
        const Run tooShort("mistral", {answers_.ids(0, {0, 5})}, {.cache = "static", .maxCacheLen = 7});
        QCOMPARE(summaryOf(checkTrace(tooShort.trace())), "cache-overflow@3 step-failed@3<cache-overflow");
        const Run tooLong("gpt2", {{.ids = std::vector<int64_t>(63, 5)}});
        QCOMPARE(summaryOf(checkTrace(tooLong.trace())), "cache-overflow@2 step-failed@2<cache-overflow");
    }

    void nonFinite() {
        Segment rows = answers_.embeddings(0, {0, 3});
        rows.embeddings.values[40] = NAN;
        const Verdict verdict = checkTrace(Run("llama", {rows}).trace());
        QCOMPARE(summaryOf(verdict), "non-finite@0");
        QCOMPARE(verdict.findings[0].layer, 0);
        QVERIFY_HOLDS(messageOf(verdict.findings[0]).c_str(), "embedding row 1");
    }

    void embeddingScaleOnlyWarns() {
        Segment rows = answers_.embeddings(0, {0, 3});
        for (float& value : rows.embeddings.values) value *= 30;
        const Verdict verdict = checkTrace(Run("llama", {rows}).trace());
        QCOMPARE(summaryOf(verdict), "embedding-scale@0");
        QVERIFY(std::ranges::none_of(verdict.findings, isError));
    }

    void diffAlignsByPosition() {
        const std::vector<Segment> inputs{answers_.ids(0, {0, 9})};
        const Run plain("qwen2", inputs);
        const Run other("qwen2", {answers_.ids(1, {0, 12}), answers_.ids(0, {0, 9}, 1)},
                        {.cache = "static", .prefillChunk = 2}, {.devices = {"cpu:0", "cpu:1"}, .tp = 2});
        const TraceDiff same = compareTraces(plain.trace(), other.trace());
        QVERIFY(!same.first);
        QCOMPARE(same.positions.size(), 9 + 5);

        Run edited("qwen2", inputs, {.maxNewTokens = 3});
        edited.session.step({"", {"zero-slot layer=1 slot=9"}});
        const Divergence first = compareTraces(other.trace(), edited.trace()).first.value();
        QCOMPARE(std::tuple(first.row, first.position), std::tuple(1, 11));  // its row 0 is another sequence
        const Divergence later = compareTraces(plain.trace(), edited.trace()).first.value();
        QCOMPARE(std::tuple(later.step, later.position, later.layer), std::tuple(3, 11, 1));
    }
};

}  // namespace genscope::test

QTEST_GUILESS_MAIN(genscope::test::FindingsTest)
#include "findings_test.moc"
