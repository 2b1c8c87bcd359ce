#pragma once

#include <QWidget>

#include "core/io/generation_config.h"
#include "ui/state/debugger.h"

class QLabel;

namespace genscope::ui {

/// Says that the settings of the model's generation_config.json are not in use, and offers them. Otherwise it hides.
class SettingsNotice : public QWidget {
    Q_OBJECT

public:
    explicit SettingsNotice(Debugger& debugger);

    void setConfig(std::optional<GenerationConfig> config);

private:
    void refresh();

    Debugger& debugger_;
    QLabel* label_;
    std::optional<GenerationConfig> config_;
};

/// Which of its settings `options` lack, and which genscope cannot apply, in sentences. Empty if there are none.
QString describeUnused(const GenerationConfig& config, const RunOptions& options);

}  // namespace genscope::ui
