#pragma once

#include "ui/panels/panel.h"
#include "ui/state/debugger.h"

class QPlainTextEdit;
class QToolButton;

namespace genscope::ui {

class Table;

/// What the rules found. A finding that merely follows from another is folded under it.
class FindingsPanel : public Panel {
    Q_OBJECT

public:
    explicit FindingsPanel(Debugger& debugger);

Q_SIGNALS:
    /// To hold the trace on view to this checkpoint.
    void checkWanted(const std::string& checkpoint);

protected:
    void present(const Moment& narrowed) override;

private:
    void checkMore();
    const Finding* current() const;
    void offerAllowing();

    Debugger& debugger_;
    QToolButton* allow_;
    QToolButton* more_;
    Table* table_;
    QPlainTextEdit* unjudged_;
    std::vector<Finding> listed_;
};

}  // namespace genscope::ui
