#pragma once

#include "ui/panels/panel.h"

class QPlainTextEdit;

namespace genscope::ui {

class Table;

/// What the rules found. A finding that merely follows from another is folded under it.
class FindingsPanel : public Panel {
    Q_OBJECT

public:
    explicit FindingsPanel(Document& document);

protected:
    void present(const Moment& narrowed) override;

private:
    Table* table_;
    QPlainTextEdit* unjudged_;
    std::vector<Finding> listed_;
};

}  // namespace genscope::ui
