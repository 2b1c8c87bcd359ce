#pragma once

#include "ui/panels/panel.h"

namespace genscope::ui {

class Table;

/// The likeliest next tokens at the selected step, as bars.
class NextTokenPanel : public Panel {
    Q_OBJECT

public:
    explicit NextTokenPanel(Document& document);

Q_SIGNALS:
    void tokenPicked(std::int64_t token);

protected:
    void present(const Moment& moment) override;

private:
    Table* table_;
    std::shared_ptr<const StepRecord> shownStep_;
    int64_t shownRow_ = 0;
};

}  // namespace genscope::ui
