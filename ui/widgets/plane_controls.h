#pragma once

#include <QWidget>

#include "core/charts/tensor_plane.h"

class QComboBox;
class QHBoxLayout;
class QSpinBox;

namespace genscope::ui {

/// Which two axes of a tensor are drawn, and the index of each other one.
class PlaneControls : public QWidget {
    Q_OBJECT

public:
    PlaneControls();

    /// A tensor with the same axes as the last keeps its plane. A row and a head come from the shared selection.
    void present(const StepItem& item, int64_t row, int64_t head);
    const TensorPlane& plane() const { return plane_; }
    void setIndices(const Shape& at);

Q_SIGNALS:
    void changed();
    void rowPicked(std::int64_t row);
    void headPicked(std::int64_t head);

private:
    void pickAxis(bool isDown);
    void showPlane();

    StepItem item_;
    TensorPlane plane_;
    bool isChosen_ = false;
    QHBoxLayout* line_;
    QComboBox* down_;
    QComboBox* across_;
    std::vector<QSpinBox*> indices_;
};

}  // namespace genscope::ui
