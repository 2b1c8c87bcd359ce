#include "ui/panels/watch_panel.h"

#include "ui/widgets/table.h"

namespace genscope::ui {
namespace {

QStringList lineOf(const OpenTensor& tensor, const Progress& progress) {
    const TensorFigures figures = tensor.figures(progress);
    const auto number = [](float value) { return QString::number(value, 'g', 4); };
    return {shown(tensor.item().path), number(figures.norm),
            figures.nans > 0         ? QObject::tr("%L1 NaN").arg(figures.nans)
            : figures.infinities > 0 ? QObject::tr("%L1 inf").arg(figures.infinities)
                                     : number(std::max(-figures.least, figures.most))};
}

}  // namespace

WatchPanel::WatchPanel(Insides& insides)
    : Panel(insides.debugger().document()),
      insides_(insides),
      table_(new Table({tr("tensor"), tr("norm"), tr("largest")})) {
    column().setContentsMargins(0, 0, 0, 0);
    column().addWidget(table_);
    table_->setTextElideMode(Qt::ElideLeft);
    connect(&insides.debugger(), &Debugger::changed, this, &Panel::refresh, Qt::QueuedConnection);
    const auto pathOfLine = [](const QTreeWidgetItem* line) {
        return line->data(0, Qt::UserRole).toByteArray().toStdString();
    };
    connect(table_, &QTreeWidget::itemClicked, this, [=, this](const QTreeWidgetItem* line) {
        document().selection().setPart(pathOfLine(line));
        if (const auto item = insides_.selected()) insides_.select(*item);
    });
    table_->setContextMenuPolicy(Qt::ActionsContextMenu);
    table_
        ->addAction(tr("Stop Watching"), QKeySequence::Delete, this,
                    [=, this] {
                        if (const auto* line = table_->currentItem())
                            insides_.debugger().setWatched(pathOfLine(line), false);
                    })
        ->setShortcutContext(Qt::WidgetShortcut);
    table_->addAction(tr("Pin All Watched Tensors to This Step"), this, [this] {
        for (const std::string& path : insides_.debugger().watched()) insides_.pin(path);
    });
}

void WatchPanel::present(const Moment& moment) {
    Debugger& debugger = insides_.debugger();
    const std::vector<std::string> paths = debugger.watched();
    if (paths.empty() || !moment.record) {
        table_->clear();
        listed_.reset();
        return table_->setWhyEmpty(paths.empty() ? tr("Press Watch on a tensor to follow it from step to step.")
                                                 : shown(moment.whyNoStep));
    }
    const std::pair key(StepKey::of(debugger), paths);
    const auto lines = lines_.get(debugger, key, tr("Reading the watched tensors"),
                                  [key, open = insides_.opener()](const Progress& progress) {
                                      Lines found;
                                      for (const std::string& path : key.second) {
                                          try {
                                              found.push_back(lineOf(open(key.first, path, progress), progress));
                                          } catch (const InputError& error) {
                                              found.push_back({shown(path), "–", "–", sentenceOf(error.cause())});
                                          }
                                      }
                                      return found;
                                  });
    table_->setEnabled(lines != nullptr || !debugger.isRunning());
    table_->setWhyEmpty(lines_.whyNone(debugger, key));
    if (!lines || std::exchange(listed_, lines) == lines) return;
    table_->clear();
    for (size_t index = 0; index < lines->size(); ++index) {
        const QStringList& cells = (*lines)[index];
        QTreeWidgetItem* line = table_->add(cells.first(3));
        line->setData(0, Qt::UserRole, QByteArray::fromStdString(paths[index]));
        for (int cell = 1; cell < 3 && cells.size() > 3; ++cell) line->setToolTip(cell, toolTipOf(cells[3]));
    }
}

}  // namespace genscope::ui
