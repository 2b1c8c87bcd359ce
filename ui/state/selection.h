#pragma once

#include <QObject>
#include <cstdint>
#include <optional>
#include <utility>

#include "core/trace/records.h"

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

    /// The path of a module or a tensor inside the step; empty for the step as a whole.
    const std::string& part() const { return part_; }
    /// The line of a part, a frame or a finding. Without one, Source shows the line that called the model.
    const std::optional<SourcePlace>& line() const { return line_; }

    void setStep(std::int64_t step) {
        if (step != step_) line_.reset();
        set(step_, step);
    }
    void setPart(const std::string& path) {
        if (std::exchange(part_, path) != path) Q_EMIT changed();
    }
    void setLine(const std::optional<SourcePlace>& line) {
        if (std::exchange(line_, line) != line) Q_EMIT changed();
    }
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
    std::string part_;
    std::optional<SourcePlace> line_;
};

}  // namespace genscope::ui
