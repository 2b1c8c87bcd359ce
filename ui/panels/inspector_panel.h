#pragma once

#include "ui/panels/panel.h"

namespace genscope::ui {

class Table;

/// Every input of the step, and what has changed since the step before.
class InspectorPanel : public Panel {
    Q_OBJECT

public:
    explicit InspectorPanel(Document& document);

protected:
    void present(const Moment& moment) override;

private:
    Table* table_;
};

}  // namespace genscope::ui
