#pragma once

#include <QAbstractSlider>

#include "core/charts/moment.h"

namespace genscope::ui {

/// A slider over the steps, with a mark for each that failed, broke a rule or has a note. Under it lie as many
/// tracks as there is room for.
class Timeline : public QAbstractSlider {
    Q_OBJECT

public:
    Timeline();

    void present(const Moment& narrowed);
    int xOf(int64_t step) const;
    /// A line for each track, with its value at that step.
    QString describe(int64_t step) const;
    QSize sizeHint() const override { return {300, 80}; }
    QSize minimumSizeHint() const override { return {120, 26}; }

protected:
    void paintEvent(QPaintEvent* event) override;
    void mousePressEvent(QMouseEvent* event) override { mouseMoveEvent(event); }
    void mouseMoveEvent(QMouseEvent* event) override;
    bool event(QEvent* event) override;

private:
    /// The value that stands for the steps under each pixel.
    struct Pooled {
        std::vector<float> values;
        float most = 0;
    };

    int left() const;
    int64_t stepAt(double x) const;
    double spacing() const;
    void poolTracks();
    void drawTracks(QPainter& painter);
    void drawSteps(QPainter& painter) const;
    std::vector<int64_t> stepsToMark(bool isCrowded) const;

    Moment moment_;
    std::vector<Pooled> tracks_;
    std::tuple<std::shared_ptr<const RunIndex>, int64_t, int, int> pooledFor_;
    std::vector<int64_t> notable_;  // the steps that failed, or fed several positions
};

}  // namespace genscope::ui
