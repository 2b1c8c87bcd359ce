#include "core/compare/stages.h"

#include <functional>
#include <random>

#include "tests/support/trace/checks.h"

namespace genscope::test {

class StagesTest : public QObject {
    Q_OBJECT

    static constexpr size_t kStages = 60;
    static constexpr int kPositions = 24;
    static constexpr int kPrompt = 16;
    static constexpr float kRounding = 0.015F;

    /// Judges a bfloat16 run whose distances scatter around `typical` of each stage and position.
    static StageErrors judged(unsigned seed, const std::function<float(size_t, int)>& typical) {
        std::mt19937 random(seed);
        std::uniform_real_distribution<float> scatter(0.6F, 1.4F);
        const std::vector<Stage> stages(kStages, {.kind = Stage::Kind::Part});
        std::vector<std::vector<float>> distances(kPositions);
        std::vector<StageSample> samples;
        for (int position = 0; position < kPositions; ++position) {
            for (size_t stage = 0; stage < kStages; ++stage)
                distances[position].push_back(typical(stage, position) * scatter(random));
            samples.push_back({distances[position], 0, position, position >= kPrompt});
        }
        return judgeStages(stages, samples, noiseOf("bfloat16", "bfloat16"));
    }

private Q_SLOTS:
    void roundingAloneIsNoError() {
        for (unsigned seed = 0; seed < 50; ++seed) QVERIFY(!judged(seed, [](size_t, int) { return kRounding; }).first);
    }

    void theStageAtWhichTheErrorJumpsIsFoundEvenInDecodeStepsAlone() {
        for (unsigned seed = 0; seed < 2 * kStages; ++seed) {
            const size_t wrong = seed / 2;
            const int from = seed % 2 == 0 ? 0 : kPrompt;
            const auto first = judged(seed, [&](size_t stage, int position) {
                                   return stage >= wrong && position >= from ? 0.2F : kRounding;
                               }).first;
            QVERIFY(first && !first->buildsUp);
            QCOMPARE(first.value_or(WrongStage()).stage, wrong);
        }
    }

    void anErrorThatNeverJumpsIsFoundToo() {
        for (unsigned seed = 0; seed < 20; ++seed) {
            const auto first = judged(seed, [](size_t stage, int) {
                                   return std::min(0.15F, kRounding * static_cast<float>(2 + stage) / 2);
                               }).first;
            QVERIFY(first && first->buildsUp);
        }
    }
};

}  // namespace genscope::test

QTEST_GUILESS_MAIN(genscope::test::StagesTest)
#include "stages_test.moc"
