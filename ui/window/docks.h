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
    QByteArray savedLayout() const { return saveState(kLayoutVersion); }
    /// Arranges them anew if that layout is not this release's.
    void restore(const QByteArray& layout);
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
    static constexpr int kLayoutVersion = 3;

    template <typename Widget>
    Widget* add(const QString& name, const QString& title, const QString& help, Widget* panel);
    void fitTitles();
    void resizeAll();
    void fitProgram(const Debugger& debugger, const Moment& moment);
    void fitEngine(const Moment& moment);
    QDockWidget* dock(const QString& name) const;

    QList<QDockWidget*> docks_;
    bool hasSource_ = false;
    bool hasOutput_ = false;
    bool hasPool_ = false;
};

}  // namespace genscope::ui
