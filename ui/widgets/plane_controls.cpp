#include "ui/widgets/plane_controls.h"

#include <QComboBox>
#include <QHBoxLayout>
#include <QSpinBox>

#include "ui/state/qt_strings.h"

namespace genscope::ui {

PlaneControls::PlaneControls() : line_(new QHBoxLayout(this)), down_(new QComboBox), across_(new QComboBox) {
    line_->setContentsMargins(0, 0, 0, 0);
    down_->setObjectName("axisDown");
    down_->setToolTip(tr("The axis that runs down"));
    across_->setObjectName("axisAcross");
    across_->setToolTip(tr("The axis that runs across"));
    for (QComboBox* box : {down_, across_}) {
        box->setSizeAdjustPolicy(QComboBox::AdjustToContents);
        line_->addWidget(box);
        connect(box, &QComboBox::activated, this, [this, box] { pickAxis(box == down_); });
    }
}

void PlaneControls::pickAxis(bool isDown) {
    auto& own = isDown ? plane_.down : plane_.across;
    auto& other = isDown ? plane_.across : plane_.down;
    const size_t picked = (isDown ? down_ : across_)->currentIndex();
    if (other == picked) other = own;
    own = picked;
    isChosen_ = true;
    showPlane();
    Q_EMIT changed();
}

void PlaneControls::setIndices(const Shape& at) {
    for (size_t axis = 0; axis < at.size(); ++axis)
        indices_[axis]->setValue(static_cast<int>(item_.origin[axis] + at[axis]));
}

void PlaneControls::present(const StepItem& item, int64_t row, int64_t head) {
    isChosen_ = isChosen_ && item.axes == item_.axes;
    const Shape at = item.axes == item_.axes ? plane_.at : Shape(item.shape.size());
    if (!isChosen_) plane_ = usualPlane(item);
    plane_.at = at;
    for (size_t axis = 0; axis < at.size(); ++axis) {
        const std::string& name = item.axes[axis];
        plane_.at[axis] = std::max<int64_t>(std::min(name == "row"    ? row
                                                     : name == "head" ? head
                                                                      : at[axis],
                                                     item.shape[axis] - 1),
                                            0);
    }
    if (std::exchange(item_, item).axes != item.axes || down_->count() == 0) {
        for (QComboBox* box : {down_, across_}) {
            box->clear();
            for (size_t axis = 0; axis < at.size(); ++axis)
                box->addItem((box == down_ ? "↓ " : "→ ") + shown(axisName(item, axis)));
        }
    }
    while (indices_.size() < at.size()) {
        QSpinBox* box = indices_.emplace_back(new QSpinBox);
        line_->addWidget(box);
        box->setKeyboardTracking(false);
        connect(box, &QSpinBox::valueChanged, this, [this, axis = indices_.size() - 1](int value) {
            plane_.at[axis] = value - item_.origin[axis];
            if (item_.axes[axis] == "row") return Q_EMIT rowPicked(plane_.at[axis]);
            if (item_.axes[axis] == "head") return Q_EMIT headPicked(plane_.at[axis]);
            Q_EMIT changed();
        });
    }
    showPlane();
}

void PlaneControls::showPlane() {
    for (const auto& [box, axis] : {std::pair(down_, plane_.down), {across_, plane_.across}}) {
        box->setVisible(item_.shape.size() > 1);
        box->setCurrentIndex(static_cast<int>(axis.value_or(0)));
    }
    for (size_t axis = 0; axis < indices_.size(); ++axis) {
        QSpinBox* box = indices_[axis];
        box->setVisible(axis < item_.shape.size() && axis != plane_.down && axis != plane_.across &&
                        item_.shape[axis] > 1);
        if (axis >= item_.shape.size()) continue;
        const QSignalBlocker quiet(box);
        const auto first = static_cast<int>(item_.origin[axis]);
        box->setObjectName(shown(axisName(item_, axis)) + "Index");
        box->setPrefix(shown(axisName(item_, axis)) + " ");
        box->setRange(first, first + static_cast<int>(item_.shape[axis]) - 1);
        box->setValue(first + static_cast<int>(plane_.at[axis]));
    }
}

}  // namespace genscope::ui
