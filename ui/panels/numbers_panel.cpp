#include "ui/panels/numbers_panel.h"

#include <QComboBox>
#include <QPushButton>

#include "core/base/strings.h"
#include "core/charts/number_charts.h"

namespace genscope::ui {

NumbersPanel::NumbersPanel(Debugger& debugger)
    : ChartPanel(debugger.document(), [this](const Moment& moment) { return std::vector{chartOf(moment)}; }),
      debugger_(debugger),
      kind_(new QComboBox),
      load_(new QPushButton(tr("Load the Model"))),
      pin_(new QPushButton(tr("Pin"))) {
    kind_->setObjectName("numbersKind");
    kind_->addItem(tr("attention weights"), "attention");
    kind_->addItem(tr("a head's SSM state"), "state");
    kind_->addItem(tr("convolution window"), "convolution");
    kind_->addItem(tr("logit lens"), "lens");
    kind_->setToolTip(
        tr("For the selected layer, or the nearest of the right kind. Alt+[ and Alt+] change the head.\n"
           "The logit lens shows the tokens that each layer would predict."));
    load_->setObjectName("loadModel");
    pin_->setObjectName("pin");
    pin_->setToolTip(tr("Keep these numbers in the trace, so that they show without the model"));
    for (QWidget* control : std::initializer_list<QWidget*>{load_, pin_, kind_}) addControl(control);
    connect(kind_, &QComboBox::currentIndexChanged, this, &Panel::refresh);
    connect(load_, &QPushButton::clicked, this, [this] { debugger_.whenLive([] {}); });
    connect(pin_, &QPushButton::clicked, this, &NumbersPanel::pin);
    connect(&debugger, &Debugger::changed, this, &Panel::refresh, Qt::QueuedConnection);
}

const char* NumbersPanel::wantedName() const {
    return std::array{"attention", "state", "convolution", "lens"}.at(kind_->currentIndex());
}

NumbersPanel::Subject NumbersPanel::subjectOf(const Moment& moment) const {
    const std::string_view name = wantedName();
    const int64_t layer = moment.nearestLayer(name != "attention").value_or(0);
    const LayerRecord* record = moment.record->findLayer(layer);
    int64_t heads = 1;
    for (const ModuleInfo& module : moment.model().layers.at(layer).blocks)
        heads = module.sizes.contains("heads") ? module.sizes.at("heads") : heads;
    if (record != nullptr && !record->shards.empty() && record->shards[0].state &&
        !record->shards[0].state->norm.shape.empty()) {
        heads = record->shards[0].state->norm.shape[1];
    }
    return {StepKey::of(debugger_), {moment.row, layer, std::max<int64_t>(std::min(moment.head, heads - 1), 0)}};
}

Chart NumbersPanel::chartOf(const Moment& moment) {
    const std::string_view name = wantedName();
    onView_.reset();
    pin_->hide();
    load_->hide();
    if (!moment.record || moment.model().layers.empty()) return {.whyEmpty = moment.whyNoStep};
    if (name != "lens" && !moment.nearestLayer(name != "attention")) {
        return {.whyEmpty = moment.model().name +
                            (name == "attention" ? " has no attention layers." : " has no recurrent layers.")};
    }
    const Subject subject = subjectOf(moment);
    const auto isWanted = [&](const PinnedTensor& tensor) {
        return tensor.name == name && tensor.row == subject.focus.row &&
               (name == "lens" || tensor.layer == subject.focus.layer) &&
               (name == "lens" || name == "convolution" || tensor.head == subject.focus.head);
    };
    try {
        for (const PinnedTensor& pinned : moment.trace->attachments<PinnedTensor>(only(moment.step()))) {
            if (isWanted(pinned)) return tensorChart(moment, pinned);
        }
    } catch (const InputError& error) {
        return {.whyEmpty = error.what()};
    }
    if (!debugger_.isLive()) {
        load_->setVisible(debugger_.canGoOn());
        return {.whyEmpty = debugger_.canGoOn() ? "These numbers are not pinned in the trace, so they need the model."
                                                : "A recording or a redacted trace holds only summaries."};
    }
    const auto computed =
        numbers_.get(debugger_, subject, tr("Running the step again"),
                     [subject, target = debugger_.target()](const Progress& progress) {
                         Numbers numbers{target->inspect(subject.step.place, subject.focus, progress)};
                         std::vector<int64_t> ids;
                         for (const PinnedTensor& tensor : numbers.tensors)
                             ids.insert(ids.end(), tensor.tokens.begin(), tensor.tokens.end());
                         if (!ids.empty()) numbers.pieces = target->pieces(ids);
                         return numbers;
                     });
    if (!computed) return {.whyEmpty = numbers_.whyNone(debugger_, subject).toStdString()};
    const auto found = std::ranges::find_if(computed->tensors, isWanted);
    if (found == computed->tensors.end() || (moment.record->failed && name != "attention" && name != "lens")) {
        return {.whyEmpty = moment.record->failed ? "The step failed before it got that far."
                                                  : "The model did not produce these numbers for this layer and head."};
    }
    onView_ = *found;
    pin_->show();
    Moment spelled = moment;
    spelled.spell = [computed](int64_t id) {
        return printable(computed->pieces.contains(id) ? computed->pieces.at(id) : "#" + std::to_string(id));
    };
    return tensorChart(spelled, *found);
}

void NumbersPanel::pin() {
    if (onView_) debugger_.attach(debugger_.place().step, Attached::of(*onView_), onView_->tokens);
}

}  // namespace genscope::ui
