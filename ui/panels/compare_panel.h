#pragma once

#include "core/compare/diff.h"
#include "ui/panels/panel.h"

class QComboBox;
class QLabel;

namespace genscope::ui {

class ChartView;
class Table;

/// The trace on view beside another branch or another trace.
class ComparePanel : public Panel {
    Q_OBJECT

public:
    explicit ComparePanel(Document& document);

    /// Offers that trace, and chooses it.
    void compareWith(const QString& file);
    bool isSettled() const override { return !worker_.isBusy(); }

protected:
    void present(const Moment& moment) override;

private:
    struct Side {
        Path path;
        int64_t branch = 0;
        std::optional<int64_t> request;

        bool operator==(const Side&) const = default;
    };
    struct Question {
        Side a, b;
        size_t steps = 0;
        const TraceReader* onView = nullptr;  // a path may come to hold another run
        bool isIncomplete = false;

        bool operator==(const Question&) const = default;
    };

    void offerOthers(const Moment& moment);
    void pickOther(int index);
    void compare(const Question& question);
    void showComparison(const Moment& moment);

    QComboBox* other_;
    QLabel* verdict_;
    Table* table_;
    ChartView* map_;
    std::vector<Side> others_;
    std::optional<Side> chosen_;
    std::optional<Path> otherFile_;
    Question asked_;
    std::shared_ptr<const TraceDiff> comparison_;
    std::shared_ptr<const TraceReader> otherTrace_;
    int64_t rowShown_ = -1;
    Worker worker_;
};

}  // namespace genscope::ui
