#pragma once

#include "core/io/embeddings.h"
#include "ui/panels/panel.h"
#include "ui/state/debugger.h"
#include "ui/state/embedding_recipe.h"
#include "ui/state/prefix_on_view.h"

class QCheckBox;
class QComboBox;
class QDoubleSpinBox;
class QPushButton;
class QSpinBox;

namespace genscope::ui {

class EmbeddingTable;

/// A segment of embeddings, looked at and reshaped before a step feeds it. It then stays on view.
class WorkbenchPanel : public Panel {
    Q_OBJECT

public:
    explicit WorkbenchPanel(Debugger& debugger);

    /// One of the input list's.
    void showEntry(int index);
    bool isSettled() const override { return !worker_.isBusy(); }

Q_SIGNALS:
    void failed(const QString& message);
    /// A segment has come onto the bench, or none is waiting any more.
    void occupied(bool byEntry);

protected:
    void present(const Moment& moment) override;

private:
    using Entry = std::shared_ptr<const Segment>;

    QWidget* makeControls();
    QWidget* makeMenuButton();
    void followInputs();
    void showRecipe();
    void showControls(const Recipe& recipe);
    void forgetFed();
    void feedAgain();
    void study();
    void offerTensors(const Recipe& recipe, const std::vector<TensorSummary>& tensors);
    void replaceEntry(const Recipe& recipe);
    void takeControls();
    void pickTensor();
    void make(const std::function<Segment(Target&)>& maker);
    void replacePlaceholder();
    void save();

    Debugger& debugger_;
    Entry entry_;
    std::optional<Path> fedInto_;  // the trace, once a step has fed the segment
    Entry listed_;
    Entry studied_;
    std::map<std::weak_ptr<const Segment>, Recipe, std::owner_less<>> recipes_;
    QWidget* controls_;
    QComboBox* tensor_;
    QSpinBox* first_;
    QSpinBox* last_;
    QCheckBox* matches_;
    QDoubleSpinBox* factor_;
    QPushButton* again_;
    QWidget* actions_ = nullptr;
    EmbeddingTable* table_;
    PrefixOnView fed_;
    Worker worker_;
};

}  // namespace genscope::ui
