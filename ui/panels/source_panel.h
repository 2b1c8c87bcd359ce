#pragma once

#include "ui/panels/panel.h"
#include "ui/state/source.h"

class QLabel;
class QPlainTextEdit;
class QToolButton;

namespace genscope::ui {

/// The program's source, with the line marked that called for the selected step.
class SourcePanel : public Panel {
    Q_OBJECT

public:
    explicit SourcePanel(Document& document);

Q_SIGNALS:
    void failed(const QString& message);

protected:
    void present(const Moment& moment) override;
    void resizeEvent(QResizeEvent* event) override;

private:
    void load(const Moment& moment);

    QLabel* place_;
    QToolButton* edit_;
    QPlainTextEdit* text_;
    ShownLine line_;
    std::optional<std::pair<Path, std::string>> loaded_;  // a trace, and a source in it
};

}  // namespace genscope::ui
