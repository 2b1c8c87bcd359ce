#pragma once

#include <QDialog>

#include "core/trace/session_info.h"

class QCheckBox;
class QComboBox;
class QDoubleSpinBox;
class QLineEdit;
class QSpinBox;

namespace genscope::ui {

/// Every option of `genscope-cli run` that the toolbar has no room for.
class OptionsDialog : public QDialog {
    Q_OBJECT

public:
    OptionsDialog(const LoadOptions& load, const RunOptions& run, QWidget* parent);

    LoadOptions load() const;
    RunOptions run() const;

private:
    RunOptions run_;
    QComboBox* dtype_;
    QLineEdit* devices_;
    QSpinBox* shards_;
    QLineEdit* plan_;
    QSpinBox* cacheLength_;
    QSpinBox* chunk_;
    QSpinBox* newTokens_;
    QCheckBox* ignoreEos_;
    QDoubleSpinBox* temperature_;
    QSpinBox* topK_;
    QDoubleSpinBox* topP_;
    QLineEdit* seed_;
};

}  // namespace genscope::ui
