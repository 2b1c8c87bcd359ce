#include "tests/ui/driver.h"
#include "ui/panels/token_strip.h"
#include "ui/widgets/plot_library.h"

namespace genscope::test {
namespace {

constexpr int64_t kPrompt = 600;

void feedLongPrompt(Driver& user) {
    Segment prompt;
    for (int64_t slot = 0; slot < kPrompt; ++slot) prompt.ids.push_back(5 + (slot * 7 % 60));
    user.window.debugger().inputs().reset({prompt});
    user.configure([](LoadOptions&, RunOptions& run) { run.ignoreEos = true; });
}

void turnWheel(Driver& user, ui::ChartView* view, QPointF point, int notches, Qt::KeyboardModifiers keys = {}) {
    QWheelEvent wheel(point, point, {}, {0, 120 * notches}, Qt::NoButton, keys, Qt::NoScrollPhase, false);
    QApplication::sendEvent(view->plot(), &wheel);
    user.settle();
}

}  // namespace

/// The views of a long context, in the real window.
class RealSizeTest : public QObject {
    Q_OBJECT

private Q_SLOTS:
    void aZoomAlongOneAxisLastsAndFollowsTheStep() {
        Driver user;
        feedLongPrompt(user);
        user.press(Qt::Key_F10, 2);
        ui::ChartView* cache = user.view("cache");
        const QCPAxis* slots = cache->plot()->xAxis;
        QVERIFY(slots->range().contains(kPrompt) && slots->range().size() < 24);
        const QCPRange steps = cache->plot()->yAxis->range();
        turnWheel(user, cache, cache->pointOf(kPrompt, 1), -5, Qt::ControlModifier);
        QCOMPARE(cache->plot()->yAxis->range(), steps);
        const double wide = slots->range().size();
        QVERIFY(wide > 48);
        user.press(Qt::Key_F10, 2);
        QCOMPARE(slots->range().size(), wide);
        QVERIFY(slots->range().contains(kPrompt + 2));
        QTest::mouseClick(cache->findChild<QToolButton*>(), Qt::LeftButton);
        user.settle();
        QVERIFY(slots->range().size() < 24);

        // Numbers is empty while it runs each step again.
        user.trigger("numbersView");
        const QCPAxis* keys = user.view("numbers")->plot()->xAxis;
        user.press(Qt::SHIFT | Qt::Key_Right, 4);
        const double narrow = keys->range().size();
        QVERIFY(narrow < 40);
        user.press(Qt::Key_F10);
        QCOMPARE(keys->range().size(), narrow);
        QVERIFY(keys->range().contains(kPrompt + 3));
    }

    void aFindingBringsItsCellAndItsTokenIntoView() {
        Driver user;
        feedLongPrompt(user);
        user.window.debugger().stepper().stepEdited("hide-key slot=277");
        user.settle();
        ui::ChartView* masks = user.view("masks");
        turnWheel(user, masks, masks->plot()->axisRect()->center(), -30);
        QVERIFY(masks->plot()->xAxis->range().size() >= kPrompt);
        user.press(Qt::Key_F8);
        const int64_t query = user.moment().verdict->findings.at(0).marks.at(0).slot.value();
        QVERIFY(masks->plot()->xAxis->range().size() <= 24);
        QVERIFY_HOLDS(user.hover(masks, 277, query), "does not see key 277, \"");
        const auto* strip = user.in<ui::TokenStrip>("tokens");
        QVERIFY(strip->viewport()->rect().contains(strip->pointOf(0, query)));
    }

    void aPeakAmongThousandsIsDrawnAndPointedAt() {
        for (const int64_t peak : {0, 1777, 3999}) {
            Chart chart{
                .x = {"key", {0, 4000}}, .y = {"query", {0, 1}}, .heat = {{{1, 4000}, std::vector<float>(4000)}}};
            chart.heat.values.values[peak] = 0.83F;
            chart.spotAt = [](int64_t key, int64_t) { return Spot{.slot = key}; };
            ui::ChartView view;
            view.resize(500, 200);
            view.show();
            view.setChart(chart);
            view.plot()->replot();
            const QImage picture = view.plot()->grab().toImage();
            const QRect plot = view.plot()->axisRect()->rect();
            QList<QPoint> yellow;
            for (QPoint point(plot.left(), plot.center().y()); point.x() <= plot.right(); ++point.rx()) {
                if (picture.pixelColor(point).green() > 200 && picture.pixelColor(point).blue() < 100) yellow << point;
            }
            QVERIFY(yellow.size() >= 2);
            std::optional<int64_t> picked;
            connect(&view, &ui::ChartView::picked, [&](const Spot& spot) { picked = spot.slot; });
            QTest::mouseClick(view.plot(), Qt::LeftButton, {}, yellow[1]);
            QCOMPARE(picked, peak);
        }
    }

    void aTokenDrawnFromOutsideTheLikeliestIsShown() {
        Driver user;
        user.window.debugger().stepper().stepEdited("choose token=3");
        user.settle();
        const TopK& top = user.moment().record->rowRecords[0].top;
        QCOMPARE(std::ranges::count(top.ids, 3), 0);
        const QTreeWidgetItem* first = user.in<QTreeWidget>("next")->topLevelItem(0);
        QCOMPARE(first->data(0, Qt::UserRole).toInt(), 3);
        QVERIFY(first->text(1).startsWith('<') &&
                first->text(1).mid(1).chopped(1).toFloat() >= 100 * top.probabilities.back());
    }
};

}  // namespace genscope::test

QTEST_MAIN(genscope::test::RealSizeTest)
#include "real_size_test.moc"
