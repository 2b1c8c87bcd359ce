#pragma once

#include <QDialog>

#include "tests/support/fixtures.h"
#include "ui/panels/chart_panel.h"
#include "ui/window/main_window.h"

class QTreeWidget;

namespace genscope::test {

/// Uses the real window as a person would: by drops, keys and clicks. Each call waits for the window to settle.
class Driver {
public:
    /// Opens on the built-in model, with settings and sessions of its own.
    Driver();

    void settle();
    void drop(const std::vector<Path>& files);
    void press(QKeyCombination key, int times = 1);
    void trigger(const char* action);
    void pressButton(const QString& text);
    /// Clicks the button of that name, which must be on view.
    void push(const char* button);
    void type(const QString& text);
    /// Picks the entry that holds `text` from a combo box.
    void pick(const char* box, const QString& text);
    void click(QTreeWidget* table, int line, bool twice = false);
    void click(ui::ChartView* view, int64_t x, int64_t y);
    /// Points at a cell, and gives the readout.
    QString hover(ui::ChartView* view, int64_t x, int64_t y);
    void configure(const std::function<void(LoadOptions&, RunOptions&)>& change);

    /// Has `fill` deal with the next modal dialog, which it must close.
    void onDialog(const std::function<void(QDialog&)>& fill);
    /// Sets fields of the next dialog by name, and accepts it.
    void fillIn(const std::vector<std::pair<QString, QString>>& fields);
    /// Answers the next dialog that asks for one text.
    void answer(const QString& text);
    /// Answers the next file dialog.
    void onFileDialog(const Path& file, const QString& filter = {});

    /// Triggers an action that makes a report, and agrees to what that holds, which it gives.
    QString passOnReport(const char* action, bool withEverything = false);

    template <typename Widget>
    Widget* in(const char* panel) {
        return open(panel)->findChild<Widget*>();
    }
    /// Opens the panel from the View menu, if the workspace does not have it.
    QWidget* open(const char* panel);
    ui::ChartView* view(const char* panel, size_t pane = 0);
    const Chart& chart(const char* panel, size_t pane = 0) { return view(panel, pane)->chart(); }
    const Moment& moment() { return window.debugger().document().moment(); }
    int64_t stepCount() { return window.debugger().document().stepCount(); }
    /// A segment of the input list.
    const Segment& waiting(size_t index) { return *window.debugger().inputs().entries().at(index); }
    /// The strip's chips, with those that were not fed in brackets.
    QString tokens();
    QString banner();
    QString news();
    QString label(const char* name);
    /// The line that Source marks, with its number.
    QString markedLine();
    /// Clicks the first line of a panel's tree whose first cell is that, below the line that is current.
    void choose(const char* panel, const QString& text);
    /// Every cell of a panel's table, a line for each item.
    QString tableText(const char* panel);

    ScratchFolder folder;

private:
    struct Home {
        explicit Home(const Path& folder);
    };
    Home home_{folder.path()};

public:
    ui::MainWindow window{false};
};

}  // namespace genscope::test
