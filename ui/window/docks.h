#pragma once

#include <QMainWindow>

#include "ui/state/debugger.h"

namespace genscope::ui {

/// The panels, each in a dock that the user can move, stack or close.
class Docks : public QMainWindow {
    Q_OBJECT

public:
    Docks(Debugger& debugger, QAction* addEmbeddings);

    /// Puts every dock where it starts out.
    void arrange();
    /// Shows the panel of this name, and gives it the keyboard if asked.
    void reveal(const QString& name, bool focus = false);
    const QList<QDockWidget*>& all() const { return docks_; }

    bool isSettled() const;

    /// The four views as PNG files, for a report.
    std::vector<std::pair<std::string, std::string>> pictures() const;

Q_SIGNALS:
    void failed(const QString& message);

protected:
    bool eventFilter(QObject* panel, QEvent* event) override;

private:
    template <typename Widget>
    Widget* add(const QString& name, const QString& title, const QString& help, Widget* panel);
    void fitTitles();
    QDockWidget* dock(const QString& name) const;

    QList<QDockWidget*> docks_;
};

}  // namespace genscope::ui
