#include "core/compare/probes.h"

#include <cmath>
#include <random>

#include "tests/support/trace/checks.h"

namespace genscope::test {

class ProbesTest : public QObject {
    Q_OBJECT

    /// Three layers at one position, and two tokens.
    struct Computation {
        std::vector<int64_t> layers{0, 1, 2};
        std::vector<float> projection = std::vector<float>(3 * kProjections, 1);
        std::vector<float> norm{10, 10, 10};
        TopK logits{{7, 8}, {4, 2}};

        Probes probes() const { return {probesIn(layers, projection, norm).layers, logits}; }
    };

    static Comparison compared(const Probes& a, const Probes& b) {
        return compare(distancesBetween(a, b), Tolerance("float32"));
    }

private Q_SLOTS:
    void theFirstLayerThatDiffersIsGiven() {
        const Computation right;
        Computation wrong;
        wrong.norm = {10, 8, 1};
        const Comparison found = compared(right.probes(), wrong.probes());
        QVERIFY(found.differs());
        QCOMPARE(found.layer, 1);
        QCOMPARE(found.distance, 0.2F);
    }

    void logitsAreMatchedByToken() {
        const Probes right{{}, {{7, 8}, {4, 3.9999F}}};
        QVERIFY(compared(right, {{}, {{8, 7}, {4, 3.9999F}}}).agrees());
        const Comparison found = compared({{}, {{7, 8}, {4, 2}}}, {{}, {{9, 8}, {4, 2}}});
        QVERIFY(found.differs() && !found.layer);
        QCOMPARE(found.distance, 0.5F);
    }

    void withNothingInCommonThereIsNoAnswer() {
        const Computation both;
        QCOMPARE(compared({both.probes().layers}, {{}, both.logits}).agreement, Agreement::NotComparable);
    }

    void theOrderDoesNotMatterAndANaNNeverAgrees() {
        std::mt19937 random(1);
        std::normal_distribution<float> noise;
        for (int trial = 0; trial < 500; ++trial) {
            Computation a;
            Computation b;
            for (Computation* each : {&a, &b}) {
                for (float& value : each->projection) value = noise(random);
                each->logits.ids[trial % 2] = static_cast<int64_t>(random() % 3);
            }
            const Distances there = distancesBetween(a.probes(), b.probes());
            const Distances back = distancesBetween(b.probes(), a.probes());
            QCOMPARE(there.layers, back.layers);
            QCOMPARE(there.logits, back.logits);
            b = a;
            QVERIFY(compared(a.probes(), b.probes()).agrees());
            (trial % 5 < 3 ? b.norm[trial % 5] : b.logits.logits[trial % 5 - 3]) = NAN;
            QVERIFY(compared(a.probes(), b.probes()).differs());
        }
    }
};

}  // namespace genscope::test

QTEST_GUILESS_MAIN(genscope::test::ProbesTest)
#include "probes_test.moc"
