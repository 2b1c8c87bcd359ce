#pragma once

#include <QPlainTextEdit>

namespace genscope::ui {

/// What the program logs, from any thread.
class LogPanel : public QPlainTextEdit {
public:
    LogPanel();
    ~LogPanel() override;

    QSize minimumSizeHint() const override { return {100, 30}; }
};

}  // namespace genscope::ui
