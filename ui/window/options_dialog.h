#pragma once

#include <QDialog>

#include "core/io/generation_config.h"

class QCheckBox;
class QComboBox;
class QDoubleSpinBox;
class QFormLayout;
class QLineEdit;
class QSpinBox;

namespace genscope::ui {

/// Every option of `genscope-cli run` that the toolbar has no room for.
class OptionsDialog : public QDialog {
    Q_OBJECT

public:
    /// It offers the settings of the generation_config.json in `modelFolder`, if there is one.
    OptionsDialog(const LoadOptions& load, const RunOptions& run, QWidget* parent, const Path& modelFolder = {});

    /// Only the engine shards a model.
    void offerSharding(bool isOffered);

    LoadOptions load() const;
    RunOptions run() const;

private:
    void showOptions(const RunOptions& run);
    void offerSettings(const Path& modelFolder, QFormLayout& form);

    RunOptions shown_;  // for those that have no field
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
    QDoubleSpinBox* penalty_;
    QLineEdit* seed_;
};

}  // namespace genscope::ui
