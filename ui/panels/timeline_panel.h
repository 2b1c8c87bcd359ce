#pragma once

#include <QAbstractSlider>

#include "ui/panels/panel.h"

class QComboBox;
class QLabel;
class QSpinBox;

namespace genscope::ui {

/// A slider over the steps, with a mark for each that failed or broke a rule.
class Timeline : public QAbstractSlider {
    Q_OBJECT

public:
    Timeline();

    void present(const Moment& moment);
    int xOf(int64_t step) const;
    QSize sizeHint() const override { return {300, 26}; }
    QSize minimumSizeHint() const override { return {120, 26}; }

protected:
    void paintEvent(QPaintEvent* event) override;
    void mousePressEvent(QMouseEvent* event) override { mouseMoveEvent(event); }
    void mouseMoveEvent(QMouseEvent* event) override;

private:
    double spacing() const;
    std::vector<int64_t> stepsToMark(bool isCrowded) const;

    Moment moment_;
    std::vector<int64_t> notable_;  // the steps that failed, or fed several positions
};

class TimelinePanel : public Panel {
    Q_OBJECT

public:
    explicit TimelinePanel(Document& document);

Q_SIGNALS:
    void branchPicked(std::int64_t branch);

protected:
    void present(const Moment& moment) override;

private:
    Timeline* timeline_;
    QLabel* summary_;
    QComboBox* branches_;
    QSpinBox* request_;
};

}  // namespace genscope::ui
