#pragma once

#include "ui/panels/panel.h"
#include "ui/state/insides.h"

class QLabel;
class QLineEdit;
class QTreeWidgetItem;

namespace genscope::ui {

class Table;

/// A tree of what is inside the selected step: its modules, operations and weights, or its call stack and variables.
class ItemsPanel : public Panel {
    Q_OBJECT

public:
    enum class Kind : std::uint8_t { Model, Stack };

    ItemsPanel(Insides& insides, Kind kind);

Q_SIGNALS:
    /// The user wants to see the selected part's tensor.
    void tensorWanted();

protected:
    void present(const Moment& moment) override;

private:
    void list();
    void filter();
    void selectFirstNonFinite();
    const StepItem* itemOf(const QTreeWidgetItem* line) const;

    Insides& insides_;
    Kind kind_;
    QLineEdit* filter_;
    QWidget* toNonFinite_;
    QLabel* remark_;
    Table* table_;
    std::shared_ptr<const StepItems> listed_;
    std::shared_ptr<const StepItems> stack_;
    std::pair<std::shared_ptr<const StepItems>, std::string> stackOf_;  // a step's items, and the part among them
    std::map<std::string, QTreeWidgetItem*> lines_;                     // by path
    std::set<std::string> expanded_;
};

}  // namespace genscope::ui
