#pragma once

#include "ui/panels/panel.h"
#include "ui/widgets/timeline.h"

class QComboBox;
class QLabel;
class QSpinBox;

namespace genscope::ui {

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
