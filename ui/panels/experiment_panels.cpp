#include "ui/panels/experiment_panels.h"

#include <QFileDialog>
#include <QLineEdit>
#include <QRegularExpressionValidator>

#include "core/base/strings.h"
#include "core/io/embeddings.h"
#include "ui/panels/heads_panel.h"
#include "ui/widgets/buttons.h"
#include "ui/widgets/share_bars.h"
#include "ui/widgets/table.h"

namespace genscope::ui {
namespace {

QString spelled(std::span<const int64_t> ids, const TraceReader& trace, const TokenPieces& more) {
    std::string text;
    for (const int64_t id : ids)
        text += more.contains(id) ? more.at(id) : trace.piece(0, id).value_or(" #" + std::to_string(id));
    return shown(text);
}

}  // namespace

ExperimentPanel::ExperimentPanel(Debugger& debugger, Table* table, QString invitation)
    : Panel(debugger.document()),
      debugger_(debugger),
      table_(table),
      invitation_(std::move(invitation)),
      controls_(new QWidget),
      line_(new QHBoxLayout(controls_)) {
    column().setContentsMargins(0, 2, 0, 0);
    line_->setContentsMargins(4, 0, 4, 0);
    column().addWidget(controls_);
    column().addWidget(table_, 1);
}

void ExperimentPanel::present(const Moment& moment) {
    const bool hasPrefix = prefix_.of(moment) != nullptr;
    controls_->setEnabled(hasPrefix && debugger_.canGoOn());
    table_->setWhyEmpty(!hasPrefix            ? whyNoPrefix()
                        : debugger_.canGoOn() ? invitation_
                                              : tr("This needs the model, which a recording does not have."));
    if (moment.trace && listedFor_ != moment.trace->path()) table_->clear();
}

void ExperimentPanel::run(const Experiment& experiment) {
    const auto prefix = prefix_.of(document().moment());
    if (!prefix) return;
    debugger_.stepper().pause();
    debugger_.whenLive([=, this] {
        debugger_.withSession(tr("Running the experiment"),
                              [=, this, at = debugger_.place(), options = debugger_.runOptions()](
                                  LiveSession& live, const Progress& progress) -> Worker::Completion {
                                  live.markDisposable(false);
                                  const auto fill =
                                      experiment(live, TraceReader(live.path(), at.branch), *prefix, options, progress);
                                  return [=, this, path = live.path()] {
                                      table_->clear();
                                      listedFor_ = path;
                                      debugger_.follow(at);
                                      fill();
                                  };
                              });
    });
}

EffectPanel::EffectPanel(Debugger& debugger)
    : ExperimentPanel(debugger,
                      new Table({tr("token"), tr("with it"), tr("without"), tr("likeliest without"), tr("moved")}, 4),
                      tr("Press Measure to see how far the prefix moved each token after it.")) {
    controls().addWidget(buttonFor("measureEffect", tr("Measure"),
                                   tr("Feed the same tokens without the prefix, on a new branch"),
                                   [this] { measure(); }));
    subject_->setSizePolicy(QSizePolicy::Ignored, QSizePolicy::Preferred);
    controls().addWidget(subject_, 1);
    table().setItemDelegateForColumn(4, new ShareBars(this));
    table().headerItem()->setToolTip(1, tr("The token's probability after the prefix"));
    table().headerItem()->setToolTip(2, tr("Its probability after the same text without the prefix"));
    table().headerItem()->setToolTip(4, tr("The share of all probability that the prefix moved to other tokens"));
    connect(&table(), &QTreeWidget::itemClicked, this, [this](const QTreeWidgetItem* line) {
        if (this->debugger().place().branch != branch_) this->debugger().showBranch(branch_);
        this->debugger().enqueue(
            [this, step = line->data(0, Qt::UserRole).toLongLong()] { document().selectStep(step); });
    });
}

void EffectPanel::measure() {
    run([this](LiveSession& live, const TraceReader& trace, const Prefix& prefix, const RunOptions& options,
               const Progress& progress) -> Worker::Completion {
        const std::vector<TokenEffect> effects = effectOf(live, trace, prefix, options, progress);
        std::vector<int64_t> ids;
        for (const TokenEffect& each : effects) ids.push_back(each.likeliestWithout);
        const TokenPieces pieces = live.target()->pieces(ids);
        std::vector<QStringList> lines;
        for (const TokenEffect& each : effects) {
            lines.push_back({withSpacesMarked(spelled({&each.token, 1}, trace, pieces)), percentOf(each.with),
                             percentOf(each.without),
                             each.likeliestWithout == each.token
                                 ? tr("the same")
                                 : withSpacesMarked(spelled({&each.likeliestWithout, 1}, trace, pieces)),
                             percentOf(each.moved)});
        }
        return [=, this, branch = trace.branch()] {
            branch_ = branch;
            subject_->setText(tr("On branch %1. Click a token to see its heads.").arg(branch));
            for (size_t index = 0; index < lines.size(); ++index) {
                QTreeWidgetItem* line = table().add(lines[index]);
                line->setData(0, Qt::UserRole, static_cast<qlonglong>(effects[index].step));
                line->setData(4, Qt::UserRole, effects[index].moved);
                if (effects[index].likeliestWithout == effects[index].token) line->setForeground(3, theme::quietText());
            }
        };
    });
}

SweepPanel::SweepPanel(Debugger& debugger)
    : ExperimentPanel(debugger, new Table({tr("prefix"), tr("output")}, 1),
                      tr("Sweep the prefix's scale, or blend it with another, to see the outputs side by side.")),
      scales_(new QLineEdit("0.25 0.5 0.75 1 2")) {
    scales_->setObjectName("scales");
    scales_->setToolTip(tr("What to multiply the prefix by"));
    scales_->setValidator(
        new QRegularExpressionValidator(QRegularExpression(R"(( *-?\d*\.?\d*[ ,]){0,11} *-?\d*\.?\d*)"), scales_));
    controls().addWidget(plainLabel(tr("Scales")));
    controls().addWidget(scales_, 1);
    controls().addWidget(buttonFor("sweepScales", tr("Sweep"),
                                   tr("Generate once with each scale, on a branch of its own"),
                                   [this] { sweepScales(); }));
    controls().addWidget(buttonFor("blendPrefixes", tr("Blend With…"),
                                   tr("Generate with five mixtures of this prefix and another file's"),
                                   [this] { blend(); }));
    table().wrap(1);
    connect(scales_, &QLineEdit::returnPressed, this, &SweepPanel::sweepScales);
    connect(&table(), &QTreeWidget::itemActivated, this, [this](const QTreeWidgetItem* line) {
        this->debugger().showBranch(line->data(0, Qt::UserRole).toLongLong());
    });
}

void SweepPanel::sweep(const std::function<std::vector<PrefixVariant>(const Prefix&)>& vary) {
    run([=, this](LiveSession& live, const TraceReader& trace, const Prefix& prefix, const RunOptions& options,
                  const Progress& progress) -> Worker::Completion {
        std::vector<PrefixVariant> variants = vary(prefix);
        std::vector<std::pair<int64_t, QStringList>> lines;
        for (PrefixVariant& variant : variants) {
            runVariant(live, trace, prefix, options, variant, [&](double) {
                report(progress, static_cast<double>(lines.size()), static_cast<double>(variants.size()));
            });
            lines.push_back({variant.branch, {shown(variant.label), spelled(variant.tokens, trace, {})}});
        }
        return [this, lines] {
            for (const auto& [branch, cells] : lines) {
                QTreeWidgetItem* line = table().add(cells);
                line->setData(0, Qt::UserRole, static_cast<qlonglong>(branch));
                line->setToolTip(0, tr("Double-click to go to its branch"));
                for (const int cell : {0, 1}) line->setTextAlignment(cell, Qt::AlignLeft | Qt::AlignTop);
            }
        };
    });
}

void SweepPanel::sweepScales() {
    sweep([words = splitList(scales_->text().toStdString())](const Prefix& prefix) {
        std::vector<PrefixVariant> variants;
        for (const std::string& word : words)
            variants.push_back(scaled(prefix, QString::fromStdString(word).toDouble()));
        return variants;
    });
}

void SweepPanel::blend() {
    const QString name = QFileDialog::getOpenFileName(this, tr("Blend With Another Prefix"));
    if (name.isEmpty()) return;
    sweep([name](const Prefix& prefix) {
        const Segment other = readEmbeddings({pathOf(name)}, prefix.segment().embeddings.shape[1]);
        std::vector<PrefixVariant> variants;
        for (const double share : {0.0, 0.25, 0.5, 0.75, 1.0}) variants.push_back(blended(prefix, other, share));
        return variants;
    });
}

}  // namespace genscope::ui
