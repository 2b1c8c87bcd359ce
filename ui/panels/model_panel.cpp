#include "ui/panels/model_panel.h"

#include "core/trace/describe.h"
#include "ui/widgets/table.h"
#include "ui/widgets/theme.h"

namespace genscope::ui {
namespace {

QString describeShard(const ShardRecord& shard) {
    if (const auto& kv = shard.kv) return shown(kv->kind + " cache " + formatShape(kv->shape));
    return shard.state ? shown("state " + formatShape(shard.state->shape)) : QString();
}

}  // namespace

ModelPanel::ModelPanel(Document& document)
    : Panel(document), summary_(plainLabel()), table_(new Table({tr("layer"), tr("device")})) {
    column().setContentsMargins(0, 3, 0, 0);
    summary_->setWordWrap(true);
    summary_->setContentsMargins(4, 0, 4, 0);
    summary_->setMinimumWidth(100);
    summary_->setForegroundRole(QPalette::PlaceholderText);
    column().addWidget(summary_);
    column().addWidget(table_, 1);
    table_->setRootIsDecorated(true);
    table_->setHeaderHidden(true);
    table_->setIndentation(12);
    table_->setWhyEmpty(tr("Drop a model's folder on the window."));
    connect(table_, &QTreeWidget::currentItemChanged, this, [this](QTreeWidgetItem* item) {
        if (item == nullptr) return;
        this->document().selection().setLayer(
            table_->indexOfTopLevelItem(item->parent() != nullptr ? item->parent() : item));
    });
}

void ModelPanel::listLayers(const ModelInfo& model) {
    listed_ = model;
    table_->clear();
    int64_t bytes = 0;
    for (const Holding& holding : weightsByDevice(model)) bytes += holding.bytes;
    summary_->setText(shown(describeModel(model) + (bytes > 0 ? ", " + formatBytes(bytes) + " of weights" : "")));
    QStringList about{
        shown(model.name), shown(model.path),
        tr("%1 wide, %2 tokens, positions: %3").arg(model.width).arg(model.vocabulary).arg(shown(model.positions))};
    for (const std::string& note : model.notes) about << shown(note);
    about.removeAll("");
    summary_->setToolTip(toolTipOf(about.join('\n')));
    constexpr QChar kFigureSpace(0x2007);
    const qsizetype digits = QString::number(std::ssize(model.layers) - 1).size();
    for (size_t index = 0; index < model.layers.size(); ++index) {
        const LayerInfo& layer = model.layers[index];
        const QString devices =
            layer.weights.empty() ? QString()
                                  : shown(layer.weights[0].device) +
                                        (layer.weights.size() > 1 ? QString(" +%1").arg(layer.weights.size() - 1) : "");
        QTreeWidgetItem* item = table_->add(
            {QString::number(index).rightJustified(digits, kFigureSpace) + "  " + shown(describeKind(layer)), devices});
        item->setToolTip(0, toolTipOf(shown(layer.name)));
        for (const Holding& shard : layer.weights)
            table_->add({shown(formatBytes(shard.bytes)), shown(shard.device)}, item);
        for (const ModuleInfo& module : layer.blocks) {
            table_->add({shown(module.kind + ": " + describeSizes(module))}, item)->setFirstColumnSpanned(true);
        }
    }
}

void ModelPanel::present(const Moment& moment) {
    if (!moment.trace) return;
    const QSignalBlocker quiet(table_);
    const bool isOther = moment.model() != listed_;
    const bool recolours = std::exchange(wasDark_, theme::isDark()) != theme::isDark() || isOther;
    if (isOther) listLayers(moment.model());
    for (int index = 0; index < table_->topLevelItemCount(); ++index) {
        QTreeWidgetItem* item = table_->topLevelItem(index);
        const LayerRecord* layer = moment.record ? moment.record->findLayer(index) : nullptr;
        if (recolours) item->setIcon(0, theme::swatch(inkOf(listed_.layers[index])));
        const auto& shards = listed_.layers[index].weights;
        for (size_t shard = 0; shard < shards.size(); ++shard) {
            const QString held =
                layer != nullptr && shard < layer->shards.size() ? describeShard(layer->shards[shard]) : QString();
            const QString text =
                held.isEmpty() ? tr("%1 of weights").arg(shown(formatBytes(shards[shard].bytes))) : held;
            if (QTreeWidgetItem* child = item->child(static_cast<int>(shard)); child->text(0) != text)
                Table::fill(child, {text});
        }
        const bool isSuspect = std::ranges::any_of(moment.verdict->findings, [&](const Finding& finding) {
            return finding.layer == index && covers(finding, moment.step());
        });
        item->setData(0, Qt::ForegroundRole, isSuspect ? QVariant(QBrush(theme::colourOf(Ink::Wrong))) : QVariant());
    }
    QTreeWidgetItem* selected = table_->topLevelItem(static_cast<int>(moment.layer));
    const QTreeWidgetItem* current = table_->currentItem();
    if (current == nullptr || (current != selected && current->parent() != selected)) table_->setCurrentItem(selected);
}

}  // namespace genscope::ui
