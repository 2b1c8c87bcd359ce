#include "ui/window/palette.h"

#include <QApplication>
#include <QDialog>
#include <QDockWidget>
#include <QKeyEvent>
#include <QLineEdit>
#include <QMainWindow>
#include <QMenuBar>
#include <QPointer>
#include <QToolButton>
#include <QVBoxLayout>

#include "ui/widgets/table.h"

namespace genscope::ui {
namespace {

struct Entry {
    QString name;
    QString place;
    QString keys;
    std::function<void()> trigger;
};

QString withoutMnemonic(const QString& text) {
    return QString(text).replace(QRegularExpression("&(.)"), "\\1");
}

void gather(const QList<QAction*>& actions, const QString& place, std::vector<Entry>& entries) {
    for (QAction* action : actions) {
        const QString name = withoutMnemonic(action->text());
        if (QMenu* menu = action->menu()) {
            Q_EMIT menu->aboutToShow();
            gather(menu->actions(), place.isEmpty() ? name : place + " ▸ " + name, entries);
            continue;
        }
        const bool isListed =
            std::ranges::any_of(entries, [&](const Entry& each) { return each.name == name && each.place == place; });
        if (action->isSeparator() || !action->isEnabled() || name.isEmpty() || isListed) continue;
        entries.push_back(
            {name, place, action->shortcut().toString(QKeySequence::NativeText), [action = QPointer(action)] {
                 if (action) action->trigger();
             }});
    }
}

std::vector<Entry> entriesOf(const QMainWindow& window) {
    std::vector<Entry> entries;
    gather(window.menuBar()->actions(), {}, entries);
    for (const QDockWidget* holder : window.findChildren<QDockWidget*>()) {
        for (QWidget* child : holder->widget()->findChildren<QWidget*>()) {
            if (child->visibleRegion().isEmpty() || !child->isEnabled() || child->parent()->inherits("QLineEdit"))
                continue;
            auto* button = qobject_cast<QAbstractButton*>(child);
            const auto* tool = qobject_cast<QToolButton*>(child);
            gather(tool != nullptr && tool->menu() != nullptr ? tool->menu()->actions() : child->actions(),
                   holder->windowTitle(), entries);
            if (button != nullptr && !button->text().isEmpty() && (tool == nullptr || tool->menu() == nullptr))
                entries.push_back(
                    {withoutMnemonic(button->text()), holder->windowTitle(), {}, [button] { button->click(); }});
        }
    }
    return entries;
}

/// The arrow keys move through the list while the user types.
class CommandField : public QLineEdit {
public:
    explicit CommandField(QWidget* list) : list_(list) {}

protected:
    void keyPressEvent(QKeyEvent* event) override {
        if (event->key() != Qt::Key_Up && event->key() != Qt::Key_Down) return QLineEdit::keyPressEvent(event);
        QApplication::sendEvent(list_, event);
    }

private:
    QWidget* list_;
};

}  // namespace

void askForCommand(QMainWindow* window) {
    const std::vector<Entry> entries = entriesOf(*window);
    QDialog dialog(window);
    auto* list = new Table({{}, {}, {}});
    auto* query = new CommandField(list);
    auto* column = new QVBoxLayout(&dialog);
    column->addWidget(query);
    column->addWidget(list);
    dialog.setWindowTitle(QObject::tr("Commands"));
    dialog.resize(680, 400);
    query->setObjectName("command");
    query->setPlaceholderText(QObject::tr("Type a part of a command's name"));
    list->setHeaderHidden(true);
    list->setFocusPolicy(Qt::NoFocus);
    list->setWhyEmpty(QObject::tr("No command that can be used now has those words."));
    const auto narrow = [&] {
        const QStringList words = query->text().split(' ', Qt::SkipEmptyParts);
        list->clear();
        // Those whose names start with the text come first.
        for (const bool startsSo : {true, false}) {
            for (size_t index = 0; index < entries.size(); ++index) {
                const Entry& entry = entries[index];
                const auto isIn = [&](const QString& word) {
                    return (entry.name + " " + entry.place).contains(word, Qt::CaseInsensitive);
                };
                if (entry.name.startsWith(query->text(), Qt::CaseInsensitive) != startsSo ||
                    !std::ranges::all_of(words, isIn))
                    continue;
                QTreeWidgetItem* line = list->add({entry.name, entry.place, entry.keys});
                line->setData(0, Qt::UserRole, static_cast<int>(index));
                for (const int cell : {1, 2}) line->setForeground(cell, dialog.palette().placeholderText());
            }
        }
        list->setCurrentItem(list->topLevelItem(0));
    };
    QObject::connect(query, &QLineEdit::textChanged, &dialog, narrow);
    QObject::connect(query, &QLineEdit::returnPressed, &dialog, &QDialog::accept);
    QObject::connect(list, &QTreeWidget::itemClicked, &dialog, &QDialog::accept);
    narrow();
    if (dialog.exec() == QDialog::Accepted && list->currentItem() != nullptr)
        entries[list->currentItem()->data(0, Qt::UserRole).toInt()].trigger();
}

}  // namespace genscope::ui
