#include "tests/ui/driver.h"

#include <QLabel>
#include <QPushButton>

#include "ui/panels/token_strip.h"
#include "ui/widgets/banner.h"
#include "ui/widgets/plot_library.h"
#include "ui/widgets/theme.h"

namespace genscope::test {

Driver::Home::Home(const Path& folder) {
    qputenv("XDG_DATA_HOME", (folder / "data").c_str());
    QSettings::setPath(QSettings::NativeFormat, QSettings::UserScope, (folder / "config").c_str());
    QApplication::setOrganizationName("genscope");
    QApplication::setAttribute(Qt::AA_DontUseNativeDialogs);
    ui::theme::apply(ui::theme::Mode::Light);
}

Driver::Driver() {
    window.show();
    window.debugger().open({});
    settle();
}

void Driver::settle() {
    constexpr int kPatienceMilliseconds = 300000;
    int quiet = 0;
    if (!QTest::qWaitFor([&] { return (quiet = window.isSettled() ? quiet + 1 : 0) >= 3; }, kPatienceMilliseconds))
        qFatal("the window hangs");
}

void Driver::drop(const std::vector<Path>& files) {
    QList<QUrl> urls;
    for (const Path& file : files) urls << QUrl::fromLocalFile(file.c_str());
    QMimeData data;
    data.setUrls(urls);
    // To the platform's window, so that Qt finds the widget under the pointer as it does for a real drop.
    const QPoint place = window.rect().center();
    QDragEnterEvent enter(place, Qt::CopyAction, &data, Qt::LeftButton, Qt::NoModifier);
    QDropEvent release(place, Qt::CopyAction, &data, Qt::LeftButton, Qt::NoModifier);
    QApplication::sendEvent(window.windowHandle(), &enter);
    QApplication::sendEvent(window.windowHandle(), &release);
    settle();
}

void Driver::press(QKeyCombination key, int times) {
    for (int time = 0; time < times; ++time) {
        window.activateWindow();
        if (!QTest::qWaitForWindowActive(&window)) qFatal("the window cannot be given the keyboard");
        QTest::keyClick(window.windowHandle(), key.key(), key.keyboardModifiers());
        settle();
    }
}

void Driver::trigger(const char* action) {
    window.findChild<QAction*>(action)->trigger();
    settle();
}

void Driver::pressButton(const QString& text) {
    for (QPushButton* button : window.findChildren<QPushButton*>()) {
        if (button->text() == text && button->isVisible()) QTest::mouseClick(button, Qt::LeftButton);
    }
    settle();
}

void Driver::push(const char* button) {
    const auto all = window.findChildren<QAbstractButton*>(button);
    const auto found = std::ranges::find_if(all, [](const QWidget* each) { return !each->visibleRegion().isEmpty(); });
    if (found == all.end() || !(*found)->isEnabled()) qFatal("%s cannot be pressed", button);
    QTest::mouseClick(*found, Qt::LeftButton);
    settle();
}

void Driver::choose(const char* panel, const QString& text) {
    auto* table = in<QTreeWidget>(panel);
    auto line = table->currentItem() != nullptr ? QTreeWidgetItemIterator(table->currentItem())
                                                : QTreeWidgetItemIterator(table);
    while (*line != nullptr && (*line)->text(0) != text) ++line;
    if (*line == nullptr) qFatal("no line is %s in\n%s", qPrintable(text), qPrintable(tableText(panel).left(600)));
    table->scrollToItem(*line);
    QTest::mouseClick(table->viewport(), Qt::LeftButton, {}, table->visualItemRect(*line).topLeft() + QPoint(10, 6));
    settle();
}

void Driver::type(const QString& text) {
    press(Qt::CTRL | Qt::Key_L);
    QTest::keyClicks(window.focusWidget(), text);
    press(Qt::Key_Return);
}

void Driver::pick(const char* box, const QString& text) {
    auto* combo = window.findChild<QComboBox*>(box);
    const int index = combo->findText(text, Qt::MatchContains);
    if (index < 0) qFatal("no such entry: %s", qPrintable(text));
    combo->setCurrentIndex(index);
    Q_EMIT combo->activated(index);
    settle();
}

void Driver::click(QTreeWidget* table, int line, bool twice) {
    table->scrollToItem(table->topLevelItem(line));
    const QPoint point = table->visualItemRect(table->topLevelItem(line)).topLeft() + QPoint(40, 6);
    QTest::mouseClick(table->viewport(), Qt::LeftButton, {}, point);
    if (twice) QTest::mouseDClick(table->viewport(), Qt::LeftButton, {}, point);
    settle();
}

void Driver::click(ui::ChartView* view, int64_t x, int64_t y) {
    QTest::mouseClick(view->plot(), Qt::LeftButton, {}, view->pointOf(x, y));
    settle();
}

QString Driver::hover(ui::ChartView* view, int64_t x, int64_t y) {
    const QPointF point = view->pointOf(x, y);
    QMouseEvent move(QEvent::MouseMove, point, view->plot()->mapToGlobal(point), Qt::NoButton, Qt::NoButton,
                     Qt::NoModifier);
    QApplication::sendEvent(view->plot(), &move);
    return view->readout();
}

void Driver::configure(const std::function<void(LoadOptions&, RunOptions&)>& change) {
    LoadOptions load = window.debugger().loadOptions();
    RunOptions run = window.debugger().runOptions();
    change(load, run);
    window.debugger().configure(load, run);
    settle();
}

void Driver::onDialog(const std::function<void(QDialog&)>& fill) {
    QTimer::singleShot(5, &window, [this, fill] {
        auto* dialog = qobject_cast<QDialog*>(QApplication::activeModalWidget());
        dialog != nullptr ? fill(*dialog) : onDialog(fill);
    });
}

void Driver::fillIn(const std::vector<std::pair<QString, QString>>& fields) {
    onDialog([fields](QDialog& dialog) {
        for (const auto& [name, value] : fields) {
            if (auto* box = dialog.findChild<QComboBox*>(name))
                box->setCurrentIndex(box->findText(value, Qt::MatchContains));
            if (auto* box = dialog.findChild<QCheckBox*>(name)) box->click();
            if (auto* field = dialog.findChild<QLineEdit*>(name)) field->setText(value);
        }
        dialog.accept();
    });
}

void Driver::answer(const QString& text) {
    onDialog([text](QDialog& dialog) {
        dynamic_cast<QInputDialog&>(dialog).setTextValue(text);
        dialog.accept();
    });
}

QString Driver::passOnReport(const char* action, bool withEverything) {
    QString holds;
    QTimer answerer;
    QObject::connect(&answerer, &QTimer::timeout, [&] {
        auto* dialog = qobject_cast<QDialog*>(QApplication::activeModalWidget());
        const QLabel* label = dialog == nullptr ? nullptr : dialog->findChild<QLabel*>("holds");
        if (label == nullptr) return;
        if (std::exchange(withEverything, false)) return dialog->findChild<QPushButton*>("includeEverything")->click();
        holds = label->text();
        dialog->accept();
    });
    answerer.start(5);
    trigger(action);
    if (!QTest::qWaitFor([&] { return !holds.isEmpty(); }, 60000)) qFatal("no report was shown");
    settle();
    return holds;
}

void Driver::onFileDialog(const Path& file, const QString& filter) {
    onDialog([=](QDialog& dialog) {
        auto& files = dynamic_cast<QFileDialog&>(dialog);
        if (!filter.isEmpty()) files.selectNameFilter(files.nameFilters().filter(filter).front());
        files.findChild<QLineEdit*>("fileNameEdit")->setText(file.c_str());
        dialog.accept();
    });
}

QWidget* Driver::open(const char* panel) {
    const auto* holder = window.findChild<QDockWidget*>(QString(panel) + "Dock");
    if (holder->isHidden()) trigger(qPrintable(QString(panel) + "View"));
    return holder->widget();
}

ui::ChartView* Driver::view(const char* panel, size_t pane) {
    return dynamic_cast<ui::ChartPanel&>(*open(panel)).views().at(pane);
}

QString Driver::tokens() {
    const auto* strip = in<ui::TokenStrip>("tokens");
    QStringList rows;
    for (const Paragraph& paragraph : strip->flow().paragraphs()) {
        rows << QString();
        for (const Chip& chip : paragraph.chips) {
            const QString label = strip->labelOf(paragraph, chip);
            rows.back() += chip.status == Chip::Status::Fed ? label : "[" + label + "]";
        }
    }
    return rows.join('\n');
}

QString Driver::banner() {
    return window.findChild<ui::Banner*>()->message();
}

QString Driver::news() {
    return label("news");
}

QString Driver::label(const char* name) {
    return window.findChild<QLabel*>(name)->text();
}

QString Driver::markedLine() {
    const auto marks = in<QPlainTextEdit>("source")->extraSelections();
    return marks.isEmpty() ? QString() : marks[0].cursor.block().text().simplified();
}

QString Driver::tableText(const char* panel) {
    QString text;
    for (QTreeWidgetItemIterator item(in<QTreeWidget>(panel)); *item != nullptr; ++item) {
        for (int cell = 0; cell < (*item)->columnCount(); ++cell) text += (*item)->text(cell) + "|";
        text += "\n";
    }
    return text;
}

}  // namespace genscope::test
