#include <QXmlStreamReader>

#include "core/report/svg.h"
#include "tests/support/trace/checks.h"

namespace genscope::test {
namespace {

Moment momentOf(const std::string& name, int64_t step, int64_t row = 0) {
    const auto trace = std::make_shared<TraceReader>(sample(name));
    for (int64_t earlier = 0; earlier < step; ++earlier) trace->record(earlier);
    return {.trace = trace,
            .record = trace->record(step),
            .verdict = std::make_shared<Verdict>(checkTrace(*trace)),
            .row = row};
}

/// All its text, or why it is not XML.
QString wordsIn(const std::string& svg) {
    QXmlStreamReader reader(QByteArray::fromStdString(svg));
    QString words;
    while (!reader.atEnd()) {
        if (reader.readNext() == QXmlStreamReader::Characters) words += reader.text().toString() + "\n";
    }
    return reader.hasError() ? "not XML: " + reader.errorString() : words;
}

}  // namespace

class ChartsTest : public QObject {
    Q_OBJECT

private Q_SLOTS:
    void theCacheShowsWhatWasFed() {
        const Chart first = cacheChart(momentOf("version-2", 1));
        QCOMPARE(first.inkAt(0, 0), Ink::Embedding);
        QCOMPARE(first.inkAt(5, 0), Ink::Prompt);
        QCOMPARE(first.inkAt(6, 1), Ink::Generated);
        QCOMPARE(cacheChart(momentOf("version-2", 1, 1)).inkAt(2, 0), Ink::Padding);
    }

    void aMaskIsCausal() {
        const Chart mask = maskCharts(momentOf("version-2", 0)).at(0);
        for (int64_t query = 0; query < 6; ++query) {
            for (int64_t key = 0; key < 6; ++key) QCOMPARE(mask.inkAt(key, query) == Ink::Visible, key <= query);
        }
    }

    void everyViewIsDrawnWithItsAxes() {
        for (const char* name : {"version-1", "version-1-recorded", "version-2", "version-2-requests"}) {
            for (int64_t step = 0; step < std::ssize(TraceReader(sample(name)).steps()); ++step) {
                const Moment moment = momentOf(name, step);
                std::vector<Chart> charts = maskCharts(moment);
                std::ranges::move(stateCharts(moment, StateFigure::Norm), std::back_inserter(charts));
                charts.insert(charts.end(), {cacheChart(moment), placementChart(moment)});
                for (const Chart& chart : charts) {
                    if (!chart.whyEmpty.empty()) continue;
                    const std::string svg = svgOf(chart);
                    QVERIFY_HOLDS(wordsIn(svg), chart.x.label.c_str());
                    QVERIFY(svg.find("\"nan") == std::string::npos && svg.find("\"inf") == std::string::npos);
                }
            }
        }
    }

    void textStaysText() {
        const std::string hostile = "</text><script>&\"'";
        Chart chart{
            .note = hostile + "\x01\xff", .x = {hostile, {0, 2}, {0, 2}}, .y = {"", {0, 1}, {0, 1}, {{0, hostile}}}};
        chart.patches = {{only(0), only(0)}};
        chart.cellText = [&](int64_t, int64_t) { return std::string(hostile); };
        QVERIFY(wordsIn(svgOf(chart)).count(hostile.c_str()) >= 5);
    }
};

}  // namespace genscope::test

QTEST_GUILESS_MAIN(genscope::test::ChartsTest)
#include "charts_test.moc"
