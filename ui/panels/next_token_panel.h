#pragma once

#include "ui/panels/panel.h"

class QTreeWidgetItem;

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
    QTreeWidgetItem* addToken(const Moment& moment, int64_t id, const QString& probability, const QString& logit);

    Table* table_;
    std::shared_ptr<const StepRecord> shownStep_;
    int64_t shownRow_ = 0;
};

}  // namespace genscope::ui
