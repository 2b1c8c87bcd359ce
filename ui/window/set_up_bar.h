#pragma once

#include <QWidget>

#include "ui/state/debugger.h"

class QComboBox;

namespace genscope::ui {

/// The toolbar's choice of devices, cache and fault.
class SetUpBar : public QWidget {
    Q_OBJECT

public:
    explicit SetUpBar(Debugger& debugger);

private:
    void offerPlacements();
    void showSetUp();

    Debugger& debugger_;
    QComboBox* devices_;
    QComboBox* cache_;
    QComboBox* fault_;
    std::vector<LoadOptions> placements_;
};

}  // namespace genscope::ui
