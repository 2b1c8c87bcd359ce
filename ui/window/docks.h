#pragma once

#include <QMainWindow>

#include "core/check/rule.h"
#include "ui/state/debugger.h"

namespace genscope::ui {

class InputPanel;

/// The panels, each in a dock that the user can move, stack or close.
class Docks : public QMainWindow {
    Q_OBJECT

public:
    Docks(Debugger& debugger, QAction* addEmbeddings);

    /// Puts every dock where it starts out.
    void arrange();
    QByteArray savedLayout() const { return usualLayout_.value_or(saveState(kLayoutVersion)); }
    /// Arranges them anew if that layout is not this release's.
    void restore(const QByteArray& layout);
    /// Shows a dock, and gives it the keyboard if asked.
    static void reveal(QDockWidget* holder, bool focus = false);
    void revealCompare() const { reveal(dock_.compare); }
    void startTyping();
    const QList<QDockWidget*>& all() const { return docks_; }

    bool isSettled() const;

    /// The four views as PNG files, for a report.
    std::vector<std::pair<std::string, std::string>> pictures() const;

Q_SIGNALS:
    void failed(const QString& message);

protected:
    bool eventFilter(QObject* panel, QEvent* event) override;

private:
    static constexpr int kLayoutVersion = 3;

    template <typename Widget>
    Widget* add(QDockWidget*& holder, const QString& name, const QString& title, const QString& help, Widget* panel);
    void giveCompareAll(bool isGiven);
    void fitTitles();
    void resizeAll();
    void fitProgram(const Debugger& debugger, const Moment& moment);
    void fitServer(const Moment& moment);
    QDockWidget* dockFor(RuleView view) const;

    Debugger& debugger_;
    std::optional<QByteArray> usualLayout_;  // while Compare has the whole window
    struct {
        QDockWidget *cache, *masks, *state, *placement, *input, *model, *next, *tokens, *timeline, *findings, *numbers,
            *compare, *inspector, *workbench, *requests, *log, *source, *output, *blocks, *lanes;
    } dock_{};
    InputPanel* input_ = nullptr;
    QList<QDockWidget*> docks_;
    bool hasSource_ = false;
    bool hasOutput_ = false;
    bool hasPool_ = false;
};

}  // namespace genscope::ui
