#pragma once

#include <QWidget>

#include "core/trace/records.h"

namespace genscope::ui {

/// How a tensor's finite values are spread. The heights are logarithmic, so that a lone outlier shows.
class Histogram : public QWidget {
    Q_OBJECT

public:
    Histogram();

    void setFigures(TensorFigures figures);
    const TensorFigures& figures() const { return figures_; }

protected:
    void paintEvent(QPaintEvent* event) override;
    void mouseMoveEvent(QMouseEvent* event) override;

private:
    TensorFigures figures_;
};

}  // namespace genscope::ui
