#pragma once

#include "ui/panels/panel.h"
#include "ui/state/debugger.h"
#include "ui/state/source.h"

class QLabel;
class QPlainTextEdit;
class QToolButton;

namespace genscope::ui {

class Highlighter;

/// The source of the selected part, frame or finding, or else of the call for the selected step, with its line marked.
class SourcePanel : public Panel {
    Q_OBJECT

public:
    explicit SourcePanel(Debugger& debugger);

    bool isSettled() const override { return !fetcher_.isBusy() && Panel::isSettled(); }

Q_SIGNALS:
    void failed(const QString& message);
    void linePicked(const genscope::SourcePlace& line);

protected:
    void present(const Moment& moment) override;
    void resizeEvent(QResizeEvent* event) override;

private:
    void load(const Moment& moment);

    QString readFile(const Path& trace);

    Debugger& debugger_;
    QLabel* place_;
    QToolButton* enter_;
    QToolButton* edit_;
    QPlainTextEdit* text_;
    ShownLine line_;
    Highlighter* highlighter_;
    std::optional<std::pair<Path, ShownLine>> loaded_;  // a trace, and a line that it names
    std::optional<SourcePlace> atFault_;                // of the finding that the user last went to
    bool wasDark_ = false;
    std::map<std::pair<Path, QString>, QString> fetched_;  // a host's files, for a trace
    Worker fetcher_;
};

}  // namespace genscope::ui
