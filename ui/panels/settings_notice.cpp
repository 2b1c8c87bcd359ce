#include "ui/panels/settings_notice.h"

#include <QHBoxLayout>
#include <QToolButton>

#include <fmt/format.h>

#include "core/base/log.h"
#include "ui/widgets/text.h"

namespace genscope::ui {
namespace {

QString listOf(const std::vector<std::string>& settings) {
    return shown(fmt::format("{}", fmt::join(settings, ", ")));
}

}  // namespace

QString describeUnused(const GenerationConfig& config, const RunOptions& options) {
    QStringList sentences;
    if (const auto unused = config.unusedBy(options); !unused.empty())
        sentences << QObject::tr("Not in use: %1.").arg(listOf(unused));
    if (const auto unsupported = config.unsupported(); !unsupported.empty())
        sentences << QObject::tr("genscope cannot apply %1.").arg(listOf(unsupported));
    return sentences.join(' ');
}

SettingsNotice::SettingsNotice(Debugger& debugger)
    : debugger_(debugger), label_(plainLabel(tr("generation_config is not in use"))) {
    setObjectName("settingsNotice");
    label_->setWordWrap(true);
    auto* use = new QToolButton;
    use->setText(tr("Use"));
    auto* line = new QHBoxLayout(this);
    line->setContentsMargins(0, 0, 0, 0);
    line->addWidget(label_, 1);
    line->addWidget(use);
    connect(use, &QToolButton::clicked, this, [this] {
        if (!config_) return;
        debugger_.configure(debugger_.loadOptions(), config_->over(debugger_.runOptions()));
        const QString rest = describeUnused(*config_, config_->over({}));
        if (!rest.isEmpty()) log::warn(fmt::format("{}: {}", GenerationConfig::kFileName, rest.toStdString()));
        Q_EMIT debugger_.announced(tr("The settings of generation_config.json apply from the next step. ") + rest);
    });
    connect(&debugger, &Debugger::changed, this, &SettingsNotice::refresh);
    hide();
}

void SettingsNotice::setConfig(std::optional<GenerationConfig> config) {
    config_ = std::move(config);
    refresh();
}

void SettingsNotice::refresh() {
    const bool isDue =
        config_ && debugger_.canGoOn() && !debugger_.isScript() && !config_->unusedBy(debugger_.runOptions()).empty();
    setVisible(isDue);
    if (isDue) setToolTip(toolTipOf(describeUnused(*config_, debugger_.runOptions())));
}

}  // namespace genscope::ui
