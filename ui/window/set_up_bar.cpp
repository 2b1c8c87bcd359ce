#include "ui/window/set_up_bar.h"

#include <QAbstractItemView>
#include <QComboBox>
#include <QHBoxLayout>

#include "ui/state/lessons.h"
#include "ui/widgets/text.h"

namespace genscope::ui {
namespace {

QString describePlacement(const LoadOptions& options) {
    if (options.devices.empty() && options.tp == 1) return QObject::tr("automatic");
    QStringList names;
    for (const std::string& device : options.devices) names << shown(device);
    const QString devices = names.size() > 2 ? names.front() + "…" + names.back() : names.join(", ");
    if (options.tpPlan == mlpsOnlyPlan()) return QObject::tr("only MLPs sharded");
    if (!options.tpPlan.empty()) return QObject::tr("sharded by plan");
    if (options.tp > 1) return QObject::tr("%1 sharded").arg(devices.isEmpty() ? QString::number(options.tp) : devices);
    return names.size() > 1 ? QObject::tr("%1 split").arg(devices) : devices;
}

bool anyBlock(const ModelInfo& model, const std::function<bool(const ModuleInfo&)>& holds) {
    return std::ranges::any_of(model.layers,
                               [&](const LayerInfo& layer) { return std::ranges::any_of(layer.blocks, holds); });
}

/// A shard takes whole heads of attention.
bool dividesAmong(const ModelInfo& model, int64_t shards) {
    return !anyBlock(model, [&](const ModuleInfo& block) {
        return block.kind == "attention" && block.sizes.contains("heads") && block.sizes.at("heads") % shards != 0;
    });
}

/// With the projections that `mlpsOnlyPlan` names.
bool hasPlainMlps(const ModelInfo& model) {
    return model.family != "gpt2" && anyBlock(model, [](const ModuleInfo& block) { return block.kind == "mlp"; });
}

}  // namespace

SetUpBar::SetUpBar(Debugger& debugger)
    : debugger_(debugger), devices_(new QComboBox), cache_(new QComboBox), fault_(new QComboBox) {
    auto* layout = new QHBoxLayout(this);
    layout->setContentsMargins(4, 0, 4, 0);
    layout->setSpacing(4);
    const auto add = [&](const QString& text, QComboBox* box, const char* name, int letters, const QString& help) {
        auto* label = new QLabel(text);
        label->setBuddy(box);
        box->setObjectName(name);
        box->setToolTip(help);
        box->setSizeAdjustPolicy(QComboBox::AdjustToMinimumContentsLengthWithIcon);
        box->setMinimumContentsLength(letters);
        layout->addWidget(label);
        layout->addWidget(box);
    };
    add(tr("&Devices"), devices_, "devices", 10,
        tr("Split puts different layers on each device; sharded divides every layer across the devices.\nExtra CPU "
           "devices are simulated, and reject each other's tensors as GPUs do."));
    add(tr("&Cache"), cache_, "cache", 4,
        tr("A dynamic cache grows, a static one is allocated at full length, and none recomputes everything"));
    add(tr("F&ault"), fault_, "fault", 12, tr("Turn on a known bug, starting at the next step"));
    cache_->addItems({"dynamic", "static", "none"});
    fault_->addItem(tr("none"));
    for (const Fault& fault : allFaults()) {
        fault_->addItem(fault.name, fault.name);
        const QString dormant =
            *fault.dormantWith == 0 ? QString() : tr(" It has no effect with %1.").arg(fault.dormantWith);
        fault_->setItemData(fault_->count() - 1, toolTipOf(fault.whatGoesWrong + QString(".") + dormant),
                            Qt::ToolTipRole);
    }
    fault_->setMaxVisibleItems(fault_->count());
    fault_->view()->setMinimumWidth(fault_->view()->sizeHintForColumn(0) + 20);

    connect(devices_, &QComboBox::activated, this, [this](int index) {
        LoadOptions load = placements_[index];
        load.dtype = debugger_.loadOptions().dtype;
        debugger_.configure(load, debugger_.runOptions());
    });
    connect(cache_, &QComboBox::activated, this, [this] {
        RunOptions run = debugger_.runOptions();
        run.cache = cache_->currentText().toStdString();
        debugger_.configure(debugger_.loadOptions(), run);
    });
    connect(fault_, &QComboBox::activated, this,
            [this] { debugger_.stepper().setFault(fault_->currentData().toString().toStdString()); });
    connect(&debugger, &Debugger::changed, this, &SetUpBar::showSetUp);
}

void SetUpBar::offerPlacements() {
    const auto target = debugger_.target();
    const TraceReader* trace = debugger_.document().trace();
    const bool isEngines = trace != nullptr && !debugger_.isOutsideEngine();
    const std::vector<std::string> cpus{"cpu:0", "cpu:1"};
    std::vector<LoadOptions> placements{{}, {.devices = {"cpu:0"}}};
    if (isEngines && trace->model().layers.size() > 1) placements.push_back({.devices = cpus});
    if (isEngines && dividesAmong(trace->model(), 2)) placements.push_back({.devices = cpus, .tp = 2});
    if (isEngines && hasPlainMlps(trace->model()))
        placements.push_back({.devices = cpus, .tp = 2, .tpPlan = mlpsOnlyPlan()});
    std::vector<std::string> gpus(target ? target->info().gpus : 0);
    for (size_t index = 0; index < gpus.size(); ++index)
        placements.push_back({.devices = {gpus[index] = "cuda:" + std::to_string(index)}});
    if (gpus.size() > 1) placements.push_back({.devices = gpus});
    if (gpus.size() > 1 && isEngines && dividesAmong(trace->model(), std::ssize(gpus)))
        placements.push_back({.devices = gpus, .tp = std::ssize(gpus)});
    LoadOptions current = debugger_.loadOptions();
    current.dtype.clear();
    if (std::ranges::count(placements, current) == 0) placements.push_back(current);
    if (placements != placements_) {
        placements_ = placements;
        devices_->clear();
        for (const LoadOptions& placement : placements) devices_->addItem(describePlacement(placement));
        devices_->view()->setMinimumWidth(devices_->view()->sizeHintForColumn(0) + 20);
    }
    devices_->setCurrentIndex(static_cast<int>(std::ranges::find(placements_, current) - placements_.begin()));
}

void SetUpBar::showSetUp() {
    setEnabled(debugger_.canGoOn() && !debugger_.isScript());
    for (QWidget* child : findChildren<QWidget*>(Qt::FindDirectChildrenOnly)) child->setHidden(debugger_.isScript());
    fault_->setEnabled(!debugger_.isOutsideEngine());
    fault_->setCurrentIndex(std::max(fault_->findData(QString::fromStdString(debugger_.stepper().fault())), 0));
    if (!debugger_.isIdle()) return;
    offerPlacements();
    cache_->setCurrentText(shown(debugger_.runOptions().cache));
}

}  // namespace genscope::ui
