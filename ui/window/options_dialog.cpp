#include "ui/window/options_dialog.h"

#include <QCheckBox>
#include <QComboBox>
#include <QDialogButtonBox>
#include <QFormLayout>
#include <QLineEdit>
#include <QPushButton>
#include <QRegularExpressionValidator>
#include <QSpinBox>

#include "ui/panels/settings_notice.h"
#include "ui/widgets/text.h"

namespace genscope::ui {
namespace {

/// Zero stands for "not set", and shows as `whenUnset`.
QSpinBox* counter(const QString& whenUnset = {}) {
    auto* box = new QSpinBox;
    box->setRange(whenUnset.isEmpty() ? 1 : 0, std::numeric_limits<int>::max());
    box->setSpecialValueText(whenUnset);
    return box;
}

void setCount(QSpinBox* box, std::optional<int64_t> value) {
    box->setValue(static_cast<int>(std::clamp<int64_t>(value.value_or(0), 0, box->maximum())));
}

QDoubleSpinBox* share(double most) {
    auto* box = new QDoubleSpinBox;
    box->setRange(0, most);
    box->setDecimals(3);
    box->setSingleStep(0.05);
    box->setSpecialValueText(QObject::tr("off"));
    return box;
}

/// With as many decimals as it takes to give the same value back.
void setShare(QDoubleSpinBox* box, std::optional<double> given) {
    constexpr int kMostDecimals = 17;
    const double value = given.value_or(0);
    while (box->decimals() < kMostDecimals && QString::number(value, 'f', box->decimals()).toDouble() != value)
        box->setDecimals(box->decimals() + 1);
    box->setValue(value);
}

template <typename T, typename Box>
std::optional<T> unlessUnset(const Box* box) {
    return box->value() > 0 ? std::optional<T>(box->value()) : std::nullopt;
}

}  // namespace

OptionsDialog::OptionsDialog(const LoadOptions& load, const RunOptions& run, QWidget* parent, const Path& modelFolder)
    : QDialog(parent),
      dtype_(new QComboBox),
      devices_(new QLineEdit),
      shards_(counter()),
      plan_(new QLineEdit),
      cacheLength_(counter(tr("just enough"))),
      chunk_(counter(tr("all at once"))),
      newTokens_(counter()),
      ignoreEos_(new QCheckBox(tr("Continue past the end-of-sequence token"))),
      temperature_(share(100)),
      topK_(counter(tr("off"))),
      topP_(share(1)),
      penalty_(share(100)),
      seed_(new QLineEdit) {
    setWindowTitle(tr("Options"));
    dtype_->addItems({tr("automatic"), "float32", "bfloat16", "float16"});
    dtype_->setCurrentText(shown(load.dtype));
    QStringList words;
    for (const std::string& device : load.devices) words << shown(device);
    devices_->setText(words.join(", "));
    devices_->setPlaceholderText(tr("automatic"));
    words.clear();
    for (const auto& [module, style] : load.tpPlan) words << shown(module + "=" + style);
    plan_->setText(words.join(", "));
    plan_->setPlaceholderText(tr("attention by heads, MLPs by columns"));
    plan_->setMinimumWidth(300);
    setCount(shards_, load.tp);
    showOptions(run);
    seed_->setValidator(new QRegularExpressionValidator(QRegularExpression(R"(-?\d{1,18})"), this));

    auto* form = new QFormLayout(this);
    const auto add = [&](const QString& label, QWidget* field, const char* name, const QString& help) {
        field->setObjectName(name);
        field->setToolTip(help);
        form->addRow(label, field);
    };
    form->addRow(new QLabel(tr("<b>Model</b> (a change starts over)")));
    add(tr("D&ata type:"), dtype_, "dtype", tr("The dtype of the activations and the cache"));
    add(tr("&Devices:"), devices_, "devices", tr("Such as cuda:0, cuda:1. Extra CPU devices (cpu:1) are simulated"));
    add(tr("&Shards:"), shards_, "tp", tr("Tensor parallelism: each layer is split across this many devices"));
    add(tr("P&lan:"), plan_, "plan",
        tr("Module name suffixes and their transformers styles, such as up_proj=colwise, down_proj=rowwise"));
    form->addRow(new QLabel(tr("<b>Steps</b>")));
    add(tr("Prefill &chunk:"), chunk_, "chunk", tr("Feed at most this many positions per step"));
    add(tr("Static cache l&ength:"), cacheLength_, "cacheLength",
        tr("The number of slots in a static cache. A run that outgrows it fails"));
    add(tr("&New tokens:"), newTokens_, "newTokens", tr("Run stops after this many new tokens"));
    form->addRow({}, ignoreEos_);
    form->addRow(new QLabel(tr("<b>Sampling</b> (greedy if the first three are off)")));
    add(tr("&Temperature:"), temperature_, "temperature", tr("Logits are divided by this"));
    add(tr("Top-&k:"), topK_, "topK", tr("Sample among this many of the likeliest tokens"));
    add(tr("Top-&p:"), topP_, "topP", tr("Sample among the likeliest tokens that add up to this probability"));
    add(tr("&Repetition penalty:"), penalty_, "repetitionPenalty",
        tr("Values above 1 penalise tokens that are already in the sequence, even in greedy decoding"));
    add(tr("Seed:"), seed_, "seed", tr("The same seed samples the same tokens"));
    if (!modelFolder.empty()) offerSettings(modelFolder, *form);
    auto* buttons = new QDialogButtonBox(QDialogButtonBox::Ok | QDialogButtonBox::Cancel);
    connect(buttons, &QDialogButtonBox::accepted, this, &QDialog::accept);
    connect(buttons, &QDialogButtonBox::rejected, this, &QDialog::reject);
    form->addRow(buttons);
}

void OptionsDialog::showOptions(const RunOptions& run) {
    shown_ = run;
    setCount(cacheLength_, run.maxCacheLen);
    setCount(chunk_, run.prefillChunk);
    setCount(newTokens_, run.maxNewTokens);
    ignoreEos_->setChecked(run.ignoreEos);
    setShare(temperature_, run.sampling.temperature);
    setCount(topK_, run.sampling.topK);
    setShare(topP_, run.sampling.topP);
    setShare(penalty_, run.sampling.repetitionPenalty);
    seed_->setText(QString::number(run.sampling.seed));
}

void OptionsDialog::offerSettings(const Path& modelFolder, QFormLayout& form) {
    std::optional<GenerationConfig> config;
    QString problem;
    try {
        config = GenerationConfig::read(modelFolder);
    } catch (const InputError& error) {
        problem = shown(error.what());
    }
    if (problem.isEmpty() && (!config || describeUnused(*config, {}).isEmpty())) return;
    QLabel* status = plainLabel(problem);
    status->setObjectName("settingsStatus");
    status->setWordWrap(true);
    form.addRow(new QLabel(tr("<b>The model's generation_config.json</b>")));
    form.addRow(status);
    if (!config) return;
    auto* use = new QPushButton(tr("&Use Its Settings"));
    use->setObjectName("useSettings");
    use->setAutoDefault(false);
    form.addRow({}, use);
    const auto refresh = [=, this] {
        const bool isInUse = config->unusedBy(run()).empty();
        use->setEnabled(!isInUse);
        status->setText((isInUse ? tr("Its settings are filled in above. ") : QString()) +
                        describeUnused(*config, run()));
    };
    connect(use, &QPushButton::clicked, this, [=, this] {
        showOptions(config->over(run()));
        refresh();
    });
    for (const auto* box : findChildren<QSpinBox*>()) connect(box, &QSpinBox::valueChanged, this, refresh);
    for (const auto* box : findChildren<QDoubleSpinBox*>()) connect(box, &QDoubleSpinBox::valueChanged, this, refresh);
    refresh();
}

void OptionsDialog::offerSharding(bool isOffered) {
    auto* form = findChild<QFormLayout*>();
    form->setRowVisible(shards_, isOffered);
    form->setRowVisible(plan_, isOffered);
}

LoadOptions OptionsDialog::load() const {
    LoadOptions options{dtype_->currentIndex() == 0 ? "" : dtype_->currentText().toStdString(),
                        splitList(devices_->text().toStdString()), shards_->value()};
    for (const std::string& entry : splitList(plan_->text().toStdString())) {
        const size_t equals = entry.find('=');
        options.tpPlan[entry.substr(0, equals)] = equals == std::string::npos ? "" : entry.substr(equals + 1);
    }
    return options;
}

RunOptions OptionsDialog::run() const {
    return {shown_.cache,
            unlessUnset<int64_t>(cacheLength_),
            unlessUnset<int64_t>(chunk_),
            newTokens_->value(),
            ignoreEos_->isChecked(),
            {unlessUnset<double>(temperature_), unlessUnset<int64_t>(topK_), unlessUnset<double>(topP_),
             seed_->text().toLongLong(), unlessUnset<double>(penalty_), shown_.sampling.limits},
            newTokens_->value() == shown_.maxNewTokens ? shown_.maxLength : std::nullopt};
}

}  // namespace genscope::ui
