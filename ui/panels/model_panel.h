#pragma once

#include "ui/panels/panel.h"

class QLabel;

namespace genscope::ui {

class Table;

/// The model's layers, their blocks, and what each shard holds at the selected step.
class ModelPanel : public Panel {
    Q_OBJECT

public:
    explicit ModelPanel(Document& document);

protected:
    void present(const Moment& moment) override;

private:
    void listLayers(const ModelInfo& model);

    QLabel* summary_;
    Table* table_;
    ModelInfo listed_;
    bool wasDark_ = false;
};

}  // namespace genscope::ui
