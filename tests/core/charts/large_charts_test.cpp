#include <QRegularExpression>
#include <cmath>

#include "core/base/strings.h"
#include "core/charts/axis_view.h"
#include "core/charts/number_charts.h"
#include "core/charts/pooled_heat.h"
#include "core/charts/slot_contents.h"
#include "core/charts/ticks.h"
#include "core/report/svg.h"
#include "core/trace/writer.h"
#include "tests/support/trace/checks.h"

namespace genscope::test {
namespace {

constexpr int64_t kPrompt = 4000;
constexpr double kWidth = 480;

/// Feeds the same to each row. A token's id is its slot, plus 10,000 for each row before it, plus `offset`.
StepRecord stepOf(int64_t number, int64_t past, int64_t fed, int64_t rows = 1, int64_t offset = 0) {
    StepRecord step;
    static_cast<StepOutline&>(step) = {.step = number, .cache = 0, .rows = rows, .past = past, .fed = fed};
    step.origins.assign(rows, std::string(fed, fed > 1 ? 'p' : 'g'));
    step.chosen.assign(rows, kNoToken);
    step.ids.shape = {rows, fed};
    step.masks = {{kFullAttention, 1, fed, past + fed}};
    for (int64_t slot = past; slot < past + fed; ++slot) step.masks[0].runs.push_back({{0, slot + 1}});
    for (int64_t row = 0; row < rows; ++row) {
        step.sequences.push_back({.id = row, .row = row, .fed = fed, .past = past});
        for (int64_t slot = past; slot < past + fed; ++slot) step.ids.values.push_back(slot + (10000 * row) + offset);
    }
    return step;
}

std::vector<StepRecord> longRun(int64_t rows = 1) {
    std::vector<StepRecord> steps{stepOf(0, 0, kPrompt, rows)};
    for (int64_t step = 1; step < 30; ++step) steps.push_back(stepOf(step, kPrompt + step - 1, 1, rows));
    return steps;
}

QString tokensOf(const Moment& moment, Range slots) {
    QStringList words;
    for (const std::string& word : tokensInSlots(moment, slots)) words << word.c_str();
    return words.join(' ');
}

Finding findingOf(const char* rule, const Mark& mark) {
    return {.rule = rule, .severity = kError, .step = mark.step, .lastStep = mark.step, .marks = {mark}};
}

/// One query's, with a peak at that key.
PinnedTensor weightsOf(int64_t peak) {
    PinnedTensor weights{.name = "attention", .origin = {kPrompt, 0}};
    weights.values = {{1, kPrompt + 1}, std::vector<float>(kPrompt + 1, 4e-5F)};
    weights.values.values[peak] = 0.83F;
    return weights;
}

}  // namespace

/// Charts of thousands of positions and dozens of layers.
class LargeChartsTest : public QObject {
    Q_OBJECT

    Moment momentOf(const std::vector<StepRecord>& steps, int64_t selected, std::vector<Finding> findings = {}) {
        const Path path = folder_.path() / (std::to_string(++traces_) + ".gstrace");
        RunIndex runIndex;
        {
            TraceWriter writer(path, {"test"}, {.name = "model", .layers = {{"layer", kFullAttention}}});
            for (const StepRecord& step : steps) {
                writer.write(step);
                runIndex.add(step);
            }
        }
        const auto trace = std::make_shared<TraceReader>(path);
        for (int64_t earlier = 0; earlier < selected; ++earlier) trace->record(earlier);
        return {trace, trace->record(selected), std::make_shared<Verdict>(Verdict{std::move(findings)}),
                std::make_shared<RunIndex>(runIndex)};
    }

    ScratchFolder folder_;
    int traces_ = 0;

private Q_SLOTS:
    void aDecodeStepIsWideEnoughToRead() {
        const Moment moment = momentOf(longRun(), 20);
        for (const Chart& chart : {cacheChart(moment), maskCharts(moment).at(0)}) {
            const Range slots = firstView(chart.x, kWidth);
            QVERIFY(slots.contains(kPrompt + 19) && slots.size() <= 24);
            QVERIFY(chart.x.all.contains(0));
        }
        QVERIFY_HOLDS(svgOf(cacheChart(moment)).c_str(), ">4018<");
        QVERIFY(firstView(cacheChart(momentOf(longRun(), 0)).x, kWidth).contains({0, kPrompt}));
    }

    void distantStepsAreMadeOnlyOnceTheyAreInView() {
        std::vector<StepRecord> steps(1200);
        for (int64_t step = 0; step < 1200; ++step) steps[step] = stepOf(step, step, 1);
        steps[1111].failed = true;
        steps[1111].error = StepError{"it threw"};
        Chart chart = cacheChart(momentOf(steps, 0));
        QCOMPARE(chart.x.all.end, 1200);
        chart.makeLines(chart.y.shown, 100);
        QCOMPARE(chart.inkAt(1199, 1199), std::nullopt);
        chart.makeLines(chart.y.all, 10);
        QVERIFY(chart.patches.size() < 100);
        QCOMPARE(chart.inkAt(1111, 1111), Ink::Wrong);
        chart.makeLines({1190, 1200}, 100);
        QCOMPARE(chart.inkAt(1199, 1199), Ink::Generated);
    }

    void aFindingBringsItsCellIntoView() {
        auto steps = longRun();
        steps[5].masks[0].runs = {{{0, 1777}, {1778, kPrompt + 5}}};
        const Mark hidden{.step = 5, .slot = kPrompt + 4, .mask = kFullAttention, .slots = {{0, kPrompt + 5}}};
        const Chart mask = maskCharts(momentOf(steps, 5, {findingOf("mask-causality", hidden)})).at(0);
        QCOMPARE(mask.inkAt(1777, kPrompt + 4), Ink::Wrong);
        QVERIFY(firstView(mask.x, kWidth).contains(1777) && firstView(mask.x, kWidth).size() <= 24);

        Moment moment = momentOf(
            steps, 0, {findingOf("position-continuity", {.slot = 900}), findingOf("embedding-scale", {.slot = 2500})});
        const auto slots = [&] { return firstView(cacheChart(moment).x, kWidth); };
        QVERIFY(slots().contains(900) && slots().size() <= 24);
        moment.pickedRule = "embedding-scale";
        QVERIFY(slots().contains(2500) && slots().size() <= 24);
        QCOMPARE(cacheChart(moment).selected.back().x, only(2500));
    }

    void aZoomMovesWithTheStepOnlyIfItShowsIt() {
        const auto axisAt = [](int64_t slot) {
            return Axis{.label = "slot", .all = {0, slot + 1}, .followed = only(slot)};
        };
        const auto after = [&](Span chosen, int64_t slot) {
            AxisView view;
            view.choose(axisAt(4000), chosen);
            view.carryOver(axisAt(4000), axisAt(slot));
            return view.span(axisAt(slot), kWidth);
        };
        QCOMPARE(after({3901, 4001}, 4010), (Span{3911, 4011}));
        QCOMPARE(after({100, 200}, 4010), (Span{100, 200}));
        QCOMPARE(after({-9000, 9000}, 4010), (Span{0, 4011}));
    }

    void poolingKeepsThePeak() {
        const Moment moment = momentOf(longRun(), 1);
        for (const int64_t peak : {int64_t{0}, int64_t{1777}, kPrompt}) {
            const Chart chart = tensorChart(moment, weightsOf(peak));
            const PooledHeat pooled(chart, chart.x.all, chart.y.all, kWidth, 100);
            QVERIFY(pooled.values().shape[1] <= kWidth / 3);
            QCOMPARE(std::ranges::max(pooled.values().values), 0.83F);
            QCOMPARE(pooled.sourceOf(peak == kPrompt ? peak - 1 : peak + 1, kPrompt).first, peak);
            const QString svg = svgOf(chart).c_str();
            QVERIFY(svg.contains(QRegularExpression(R"(width="[3-9]" height="\d+" fill="#f.e.2."><title>0\.83<)")));
            QVERIFY_HOLDS(svg, QString(">#%1<").arg(peak));
            QVERIFY_HOLDS(chart.spotAt(peak, kPrompt).text.c_str(), QString("key %1, \"#%1\"").arg(peak));
        }
        const Chart tall{.x = {"", {0, 1}}, .y = {"", {0, 4}}, .heat = {{{4, 1}, {NAN, 1, -7, 2}}}};
        QCOMPARE(PooledHeat(tall, {0, 1}, {0, 4}, 10, 2).values().values, std::vector<float>{-7});
    }

    void slotsGiveTheirTokensAfterACropAndAReorder() {
        QCOMPARE(tokensOf(momentOf({stepOf(0, 0, 4), stepOf(1, 4, 1), stepOf(2, 2, 2, 1, 100)}, 2), {0, 5}),
                 "#0 #1 #102 #103 ");
        QCOMPARE(tokensOf(momentOf({stepOf(0, 0, 2), stepOf(1, 3, 1)}, 1), {0, 4}), "   #3");
        std::vector beams{stepOf(0, 0, 2, 2), stepOf(1, 2, 1, 2)};
        beams[1].rowRecords = {{.parent = 1}, {}};
        QCOMPARE(tokensOf(momentOf(beams, 1), {0, 3}), "#10000 #10001 #2");
    }

    void labelsNeverTouch() {
        Axis layers{.all = {0, 36}, .namesOnly = true};
        for (int64_t layer = 0; layer < 36; ++layer) layers.names[layer] = std::to_string(layer);
        const Axis columns{.all = {-1, 37}, .names = {{-1, "embed"}, {36, "head"}}};
        const Axis keys{.all = {0, 40},
                        .tokensIn = [](Range cells) { return std::vector<std::string>(cells.size(), "éléphant"); },
                        .peaks = {7, 8}};
        const auto roomFor = [](const std::string& text) {
            return 6.0 * static_cast<double>(QString(text.c_str()).size() + 1);
        };
        for (const Axis& axis : {layers, columns, keys}) {
            for (const double perCell : {2.0, 3.3, 8.0, 13.0, 30.0}) {
                double taken = -HUGE_VAL;
                const std::vector<Tick> ticks = ticksOf(axis, {axis.all, perCell, roomFor});
                QVERIFY(!ticks.empty());
                for (const Tick& tick : ticks) {
                    const double half = std::max(roomFor(tick.label), roomFor(tick.token)) / 2;
                    QVERIFY((perCell * static_cast<double>(tick.cell)) - half >= taken - 1e-3 && isUtf8(tick.token));
                    taken = (perCell * static_cast<double>(tick.cell)) + half;
                }
            }
        }
    }

    void theLensShowsItsLastLayers() {
        PinnedTensor lens{
            .name = "lens", .values = {{36, 1}, std::vector<float>(36, 0.5F)}, .tokens = std::vector<int64_t>(36, 7)};
        lens.tokens[19] = 8;
        const Chart chart = tensorChart(momentOf({stepOf(0, 0, 2)}, 0), lens);
        QCOMPARE(firstView(chart.y, 120), (Range{26, 36}));
        QCOMPARE(firstView(chart.y, 600), (Range{0, 36}));
        QVERIFY_HOLDS(chart.note.c_str(), "\"#7\" leads from layer 20");
    }

    void aChartOfABatchNamesItsRow() {
        Moment moment = momentOf(longRun(2), 1, {findingOf("position-count", {.step = 1})});
        moment.row = 1;
        PinnedTensor weights = weightsOf(0);
        weights.row = 1;
        for (const std::string& heading :
             {cacheChart(moment).problem, maskCharts(moment).at(0).note, tensorChart(moment, weights).note})
            QVERIFY2(heading.starts_with("Row 1"), heading.c_str());
        QVERIFY(!cacheChart(momentOf(longRun(), 1)).note.starts_with("Row"));
    }
};

}  // namespace genscope::test

QTEST_GUILESS_MAIN(genscope::test::LargeChartsTest)
#include "large_charts_test.moc"
