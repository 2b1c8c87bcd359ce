#include "core/check/distances.h"
#include "core/trace/copy.h"
#include "tests/support/trace/checks.h"

namespace genscope::test {
namespace {

/// The findings on the clean steps of a padded batch, after `change` has been made to the record of the last.
QString afterChanging(int64_t step, const std::function<void(StepRecord&)>& change) {
    const TraceReader trace(sample("version-2"));
    Checker checker;
    for (int64_t number = 0; number <= step; ++number) {
        auto record = std::make_shared<StepRecord>(*trace.record(number));
        if (number == step) change(*record);
        checker.add(record, trace.model(), segmentsBefore(trace, number), trace.requests());
    }
    return summaryOf(checker.verdict());
}

LayerRecord& attentionIn(StepRecord& step) {
    return *std::ranges::find_if(step.layers, [](const LayerRecord& layer) { return layer.shards[0].kv.has_value(); });
}

MaskRecord& maskIn(StepRecord& step) {
    return step.masks[attentionIn(step).mask.value()];
}

}  // namespace

/// The rules that no fault sets off. Those on recordings are tried in tests/app/recorder.
class RulesTest : public QObject {
    Q_OBJECT

private Q_SLOTS:
    void unchangedIsClean() {
        QCOMPARE(afterChanging(2, [](StepRecord&) {}), "");
    }

    void aDistanceIsGivenHoweverLarge() {
        QCOMPARE(formatDistance(0.00314F), "0.31%");
        QCOMPARE(formatDistance(0.0999F), "10%");
        QCOMPARE(formatDistance(0.997F), "100%");
        QCOMPARE(formatDistance(1.42F), "142%");
        QCOMPARE(formatDistance(HUGE_VALF), "∞%");
    }

    void cacheGrowth() {
        QCOMPARE(afterChanging(2, [](StepRecord& step) { --attentionIn(step).shards[0].kv->lengthAfter; }),
                 "cache-growth@2");
        QCOMPARE(afterChanging(2, [](StepRecord& step) { attentionIn(step).shards[0].kv->lengthBefore = 0; }),
                 "cache-growth@2");
    }

    void maskShape() {
        QCOMPARE(afterChanging(
                     1, [](StepRecord& step) { maskIn(step) = {kFullAttention, 2, 1, 6, 0, {{{0, 6}}, {{3, 6}}}}; }),
                 "mask-shape@1");
    }

    void maskPadding() {
        QCOMPARE(afterChanging(1, [](StepRecord& step) { maskIn(step).runs[1] = {{0, 7}}; }), "mask-padding@1");
    }

    void inputSkipped() {
        const auto chooseEarly = [](StepRecord& step) { step.origins[0].back() = '_'; };
        QVERIFY(afterChanging(0, chooseEarly).startsWith("input-continuity@0"));
    }

    void dtypeMismatch() {
        QCOMPARE(afterChanging(0,
                               [](StepRecord& step) {
                                   std::ranges::find(step.inputs, "inputs_embeds", &InputRecord::path)->dtype =
                                       "float16";
                                   step.failed = true;
                                   step.error = {"expected the same dtype", 0};
                               }),
                 "dtype-mismatch@0 step-failed@0<dtype-mismatch");
    }

    void everyRuleHasAPage() {
        for (const Rule& rule : allRules()) {
            QVERIFY2(exists(Path(GENSCOPE_TEST_SOURCES) / "../docs/rules" / (std::string(rule.name) + ".md")),
                     rule.name);
        }
    }
};

}  // namespace genscope::test

QTEST_GUILESS_MAIN(genscope::test::RulesTest)
#include "rules_test.moc"
