#pragma once

#include <QObject>
#include <cstdint>
#include <optional>
#include <utility>

namespace genscope::ui {

/// The one selection that every view shares.
class Selection : public QObject {
    Q_OBJECT

public:
    /// -1 is before the first step.
    std::int64_t step() const { return step_; }
    std::int64_t row() const { return row_; }
    std::int64_t layer() const { return layer_; }
    std::int64_t head() const { return head_; }
    /// Of an inference server. Until one is chosen, the views show one of the selected step's.
    std::optional<std::int64_t> request() const { return request_; }
    /// The cache slot under the pointer, in whichever view.
    std::optional<std::int64_t> slot() const { return slot_; }

    void setStep(std::int64_t step) { set(step_, step); }
    void setRow(std::int64_t row) { set(row_, row); }
    void setLayer(std::int64_t layer) { set(layer_, layer); }
    void setHead(std::int64_t head) { set(head_, head); }
    void setRequest(std::optional<std::int64_t> request) {
        if (std::exchange(request_, request) != request) Q_EMIT changed();
    }
    void pointAt(std::optional<std::int64_t> slot) {
        if (std::exchange(slot_, slot) != slot) Q_EMIT pointed();
    }

Q_SIGNALS:
    void changed();
    void pointed();

private:
    void set(std::int64_t& field, std::int64_t value) {
        if (std::exchange(field, value) != value) Q_EMIT changed();
    }

    std::int64_t step_ = -1;
    std::int64_t row_ = 0;
    std::int64_t layer_ = 0;
    std::int64_t head_ = 0;
    std::optional<std::int64_t> request_;
    std::optional<std::int64_t> slot_;
};

}  // namespace genscope::ui
