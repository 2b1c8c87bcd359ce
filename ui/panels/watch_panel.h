#pragma once

#include "ui/panels/panel.h"
#include "ui/state/insides.h"

namespace genscope::ui {

class Table;

/// The figures of the watched tensors, at the selected step.
class WatchPanel : public Panel {
public:
    explicit WatchPanel(Insides& insides);

protected:
    void present(const Moment& moment) override;

private:
    using Lines = std::vector<QStringList>;

    Insides& insides_;
    Table* table_;
    Asked<std::pair<StepKey, std::vector<std::string>>, Lines> lines_;
    std::shared_ptr<const Lines> listed_;
};

}  // namespace genscope::ui
