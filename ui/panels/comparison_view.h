#pragma once

#include <QWidget>

#include "core/compare/explanation.h"

class QLabel;

namespace genscope::ui {

class ChartView;
class Table;

/// Draws one comparison. With little room it keeps the cause, the texts and the map of layers and positions.
class ComparisonView : public QWidget {
    Q_OBJECT

public:
    ComparisonView();

    /// `names` head the columns of the first run and of the second.
    void present(std::shared_ptr<const Explanation> told, int64_t row, const QStringList& names);
    /// In the place of a comparison.
    void say(const QString& sentence);
    void setRoomy(bool isRoomy);
    std::array<ChartView*, 2> charts() const { return {map_, parts_}; }

Q_SIGNALS:
    void stepPicked(int64_t step);

private:
    void showLines();
    void showTexts(int64_t row);
    void showDifferences();
    void showNextTokens();

    std::shared_ptr<const Explanation> told_;
    QLabel* cause_;
    QLabel* notes_;
    QLabel* lines_;
    Table* texts_;
    ChartView* map_;
    ChartView* parts_;
    Table* differences_;
    Table* next_;
    QWidget* upper_;
    bool isRoomy_ = false;
};

}  // namespace genscope::ui
