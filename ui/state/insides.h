#pragma once

#include "core/session/tensors.h"
#include "ui/state/asked.h"

namespace genscope::ui {

/// What lies inside the selected step, and the moves through that. Nothing is read until a panel or a move asks.
class Insides : public QObject {
    Q_OBJECT

public:
    explicit Insides(Debugger& debugger);

    Debugger& debugger() { return debugger_; }

    /// Without a target, they are the tensors that have been pinned. Null until they have come.
    std::shared_ptr<const StepItems> items();
    QString whyNone();
    /// The selected part among them.
    std::optional<StepItem> selected();
    void select(const StepItem& item);

    /// Opens a tensor of the step that `key` names, when it is called on the worker's thread.
    using Opener = std::function<OpenTensor(const StepKey& key, const std::string& path, const Progress& progress)>;
    Opener opener() const;

    /// From the step to the selected layer, from a module to its first part, and from anything else to what came next.
    /// If a line is marked, such as a finding's, it starts at what that line computed.
    void stepIn();
    void stepInAt(const SourcePlace& line);
    void stepOut();

    /// Keeps a tensor of the selected step in the trace.
    void pin(const std::string& path);

    /// A tensor that outlasts its step and its run, for others to be compared with.
    struct Baseline {
        std::shared_ptr<const OpenTensor> tensor;
        QString name;
    };
    const Baseline& baseline() const { return baseline_; }
    void setBaseline(Baseline baseline) { baseline_ = std::move(baseline); }

Q_SIGNALS:
    void entered();
    void left();

private:
    void follow();
    void enter(const StepItems& inside);

    Debugger& debugger_;
    Asked<StepKey, StepItems> items_;
    int waitingSteps_ = 0;  // times that Step In was pressed while the items were on their way
    std::pair<StepKey, std::shared_ptr<const StepItems>> latest_;  // that a panel has been given
    std::shared_ptr<const StepItems> followed_;
    int64_t layer_ = 0;
    Baseline baseline_;
};

/// Whether it belongs to the call stack, and not to the model.
inline bool isOfStack(const StepItem& item) {
    return item.kind == "frame" || item.kind == "variable";
}

}  // namespace genscope::ui
