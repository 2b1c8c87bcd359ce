#include "core/compare/probes.h"
#include "tests/support/trace/checks.h"

namespace genscope::test {

class DistancesTest : public QObject {
    Q_OBJECT

private Q_SLOTS:
    void aDistanceIsGivenHoweverLarge() {
        QCOMPARE(formatDistance(0.00314F), "0.31%");
        QCOMPARE(formatDistance(0.0999F), "10%");
        QCOMPARE(formatDistance(0.997F), "100%");
        QCOMPARE(formatDistance(1.42F), "142%");
        QCOMPARE(formatDistance(HUGE_VALF), "∞%");
    }
};

}  // namespace genscope::test

QTEST_APPLESS_MAIN(genscope::test::DistancesTest)
#include "distances_test.moc"
