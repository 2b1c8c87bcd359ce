#pragma once

#include <QMainWindow>

#include "ui/state/insides.h"

class QLabel;

namespace genscope::ui {

class Banner;
class Docks;
class FileCommands;

/// Wires the debugger to its panels, menus and toolbar.
class MainWindow : public QMainWindow {
    Q_OBJECT

public:
    /// A window that `remembers` restores its layout, and saves it when it closes.
    explicit MainWindow(bool remembers = true);
    ~MainWindow() override;

    Debugger& debugger() { return debugger_; }
    /// Whether nothing is under way, and all on screen is up to date.
    bool isSettled();

protected:
    void dragEnterEvent(QDragEnterEvent* event) override;
    void dropEvent(QDropEvent* event) override;
    void closeEvent(QCloseEvent* event) override;
    void showEvent(QShowEvent* event) override;

private:
    void addStatusBar(QAction* cancelAction);
    void showError(const QString& message);
    void showTitle();
    void showState();
    bool mayDropTrace();

    Debugger debugger_;
    Insides insides_{debugger_};
    bool remembers_;
    bool arranged_ = false;
    Banner* banner_;
    Docks* docks_ = nullptr;
    FileCommands* files_;
    QLabel* news_;
    QLabel* state_;
    QString latestNews_;
};

}  // namespace genscope::ui
