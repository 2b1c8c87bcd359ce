#include "ui/panels/tensor_panel.h"

#include <QAbstractItemView>
#include <QComboBox>
#include <QFileDialog>

#include "core/io/npy.h"
#include "ui/panels/chart_panel.h"
#include "ui/widgets/buttons.h"
#include "ui/widgets/histogram.h"
#include "ui/widgets/plane_controls.h"
#include "ui/widgets/text.h"

namespace genscope::ui {

TensorPanel::TensorPanel(Insides& insides)
    : Panel(insides.debugger().document()),
      insides_(insides),
      name_(plainLabel()),
      axes_(new PlaneControls),
      minus_(new QComboBox),
      watch_(buttonFor("watchTensor", tr("Watch"), tr("List it in Watch, at every step"))),
      pin_(buttonFor("pinTensor", tr("Pin"), tr("Keep it in the trace, so that a report shows it without the model"),
                     [this] { insides_.pin(document().selection().part()); })),
      toNonFinite_(buttonFor("goToNonFinite", tr("Go to the First"), tr("Zoom in on the first NaN or infinity"),
                             [this] { goToNonFinite(); })),
      controls_(new QWidget),
      view_(new ChartView),
      histogram_(new Histogram),
      figuresText_(plainLabel()) {
    name_->setObjectName("tensorName");
    name_->setTextInteractionFlags(Qt::TextSelectableByMouse);
    figuresText_->setObjectName("tensorFigures");
    figuresText_->setWordWrap(true);
    for (QLabel* label : {name_, figuresText_}) label->setSizePolicy(QSizePolicy::Ignored, QSizePolicy::Preferred);
    minus_->setObjectName("tensorMinus");
    minus_->setToolTip(
        tr("Show how it differs from the same tensor at another step, on another branch or in another run"));
    minus_->setSizeAdjustPolicy(QComboBox::AdjustToMinimumContentsLengthWithIcon);
    minus_->setMinimumContentsLength(18);
    watch_->setCheckable(true);
    auto* line = new QHBoxLayout(controls_);
    line->setContentsMargins(0, 0, 0, 0);
    line->addWidget(axes_);
    line->addStretch();
    line->addWidget(minus_);
    line->addWidget(buttonFor(
        "keepBaseline", tr("Set Baseline"),
        tr("Keep these values, even after a restart or with another model, to subtract them or to patch them in"),
        [this] { keepAsBaseline(); }));
    line->addWidget(watch_);
    line->addWidget(pin_);
    line->addWidget(buttonFor("saveTensor", tr("Save .npy…"), tr("Write all of it as float32, with its shape"),
                              [this] { save(); }));
    auto* foot = new QHBoxLayout;
    foot->addWidget(histogram_);
    foot->addWidget(figuresText_, 1);
    foot->addWidget(toNonFinite_);
    column().addWidget(name_);
    column().addWidget(controls_);
    column().addWidget(view_, 1);
    column().addLayout(foot);

    Selection& selection = document().selection();
    wireChart(*view_, *this, document(), [this](const QString& message) { Q_EMIT failed(message); });
    connect(&selection, &Selection::pointed, this, [this] { view_->light(document().selection().slot()); });
    connect(&insides.debugger(), &Debugger::changed, this, &Panel::refresh, Qt::QueuedConnection);
    connect(axes_, &PlaneControls::changed, this, &Panel::refresh);
    connect(axes_, &PlaneControls::rowPicked, &selection, &Selection::setRow);
    connect(axes_, &PlaneControls::headPicked, &selection, &Selection::setHead);
    connect(minus_, &QComboBox::activated, this, &TensorPanel::pickOther);
    connect(watch_, &QToolButton::clicked, this,
            [this](bool isOn) { insides_.debugger().setWatched(document().selection().part(), isOn); });
    connect(view_, &ChartView::framed, this, [this](Range columns, Range lines, QSize size) {
        const PlaneView now{columns, lines, size.width(), size.height()};
        if (std::exchange(framed_, now) != now) QMetaObject::invokeMethod(this, &Panel::refresh, Qt::QueuedConnection);
    });
}

void TensorPanel::offerOthers(const Moment& moment) {
    std::vector<Minus> others{{}, {.isStepBefore = true}};
    QStringList names{tr("its own values"), tr("minus the step before")};
    for (const Branch& branch : moment.trace->branches()) {
        if (branch.id == moment.trace->branch()) continue;
        others.push_back({.branch = branch.id});
        names << tr("minus branch %1: %2").arg(branch.id).arg(shown(branch.label));
    }
    if (const Insides::Baseline& baseline = insides_.baseline(); baseline.tensor) {
        others.push_back({.baseline = baseline.tensor});
        names << tr("minus the baseline: %1").arg(baseline.name);
    }
    if (!chosen_.file.empty()) {
        others.push_back(chosen_);
        names << tr("minus %1").arg(shown(Path(chosen_.file).filename().string()));
    }
    if (std::exchange(others_, others) != others) {
        minus_->clear();
        minus_->addItems(names << tr("minus a file…"));
        minus_->view()->setMinimumWidth(minus_->view()->sizeHintForColumn(0) + 20);
    }
    if (std::ranges::count(others_, chosen_) == 0) chosen_ = {};
    minus_->setCurrentIndex(static_cast<int>(std::ranges::find(others_, chosen_) - others_.begin()));
}

void TensorPanel::pickOther() {
    chosen_ =
        minus_->currentIndex() < std::ssize(others_)
            ? others_[minus_->currentIndex()]
            : Minus{.file = pathOf(QFileDialog::getOpenFileName(
                        this, tr("Subtract a Tensor"), {}, tr("Tensors (*.npy *.safetensors *.pt);;All files (*)")))};
    refresh();
}

bool TensorPanel::openSelected(const Moment& moment) {
    Debugger& debugger = insides_.debugger();
    const Subject subject{StepKey::of(debugger), document().selection().part(), chosen_};
    tensor_ = opened_.get(
        debugger, subject, tr("Reading the tensor"), [subject, open = insides_.opener()](const Progress& progress) {
            const auto& [step, path, minus] = subject;
            if (minus == Minus()) return open(step, path, progress);
            if (!minus.file.empty())
                return differenceOf(open(step, path, progress), openTensorFile(minus.file), progress);
            if (minus.baseline) return differenceOf(open(step, path, progress), *minus.baseline, progress);
            StepKey other = step;
            other.place = {minus.branch.value_or(step.place.branch), step.place.step - (minus.isStepBefore ? 1 : 0)};
            if (!TraceReader(other.trace, other.place.branch).steps().numbers().contains(other.place.step))
                throw InputError(path,
                                 minus.isStepBefore ? "no step comes before this one" : "that branch has no such step");
            // A target keeps one step at a time, so each is opened and read in one go.
            const OpenTensor theirs = open(other, path, progress);
            const OpenTensor held(theirs.item(), theirs.whole(progress));
            return differenceOf(open(step, path, progress), held, progress);
        });
    const bool isComing = !tensor_ && !opened_.hasEnded(debugger, subject) && !debugger.isRunning() && drawn_.first;
    if (!tensor_ && !isComing) say(opened_.whyNone(debugger, subject));
    if (!tensor_) return false;
    const StepItem& item = tensor_->item();
    name_->setText(
        tr("%1    %2 %3%4")
            .arg(shown(item.path), shown(item.dtype), shown(formatShape(item.shape)),
                 item.wholeShape.empty() ? "" : tr(", the end of %1").arg(shown(formatShape(item.wholeShape)))));
    if (checkedCount(item.shape) == 0) say(tr("It has no values."));
    axes_->present(item, moment.row, moment.head);
    axes_->show();
    return checkedCount(item.shape) > 0;
}

std::shared_ptr<const TensorTile> TensorPanel::read(Tiles& tiles, const TensorWindow& window) {
    const TileKey key{tensor_, axes_->plane(), window};
    auto tile = tiles.get(insides_.debugger(), key, tr("Reading the tensor"), [key](const Progress& progress) {
        const auto& [tensor, plane, part] = key;
        return tileOf(plane, part, tensor->read(part, progress));
    });
    if (!tile && tiles.hasEnded(insides_.debugger(), key)) say(tiles.whyNone(insides_.debugger(), key));
    return tile;
}

void TensorPanel::draw(const Moment& moment) {
    constexpr double kMargin = 0.5;
    constexpr int64_t kPixelsOfNumber = 46;
    const StepItem& item = tensor_->item();
    const TensorPlane& plane = axes_->plane();
    const auto overview = read(overviews_, windowFor(item, plane, wholeView(item, plane)));
    if (!overview) return;
    const bool isNew = std::exchange(overview_, overview) != overview;
    if (isNew) {
        scale_ = scaleFor(item, *overview);
        wanted_.reset();
    }
    std::shared_ptr<const TensorTile> tile = overview;
    const TensorWindow needed = windowFor(item, plane, framed_);
    // The frame is still the last tensor's until this one has been drawn.
    if (!isNew && framed_.width > 0 && !serves(overview->window, needed)) {
        if (!wanted_ || (!serves(*wanted_, needed) && insides_.debugger().isIdle()))
            wanted_ = windowFor(item, plane, framed_, kMargin);
        tile = read(details_, *wanted_);
        if (!tile) return;
        if (!serves(*wanted_, needed) && insides_.debugger().isIdle())
            QMetaObject::invokeMethod(this, &Panel::refresh, Qt::QueuedConnection);
    }
    const std::pair drawn(tile, framed_.width >= kPixelsOfNumber * framed_.columns.size());
    if (std::exchange(drawn_, drawn) != drawn)
        view_->setChart(planeChart(moment, item, plane, tile, scale_, drawn.second));
    if (isNew) QMetaObject::invokeMethod(this, &Panel::refresh, Qt::QueuedConnection);
}

void TensorPanel::showFigures() {
    const auto found =
        !drawn_.first
            ? nullptr
            : figures_.get(insides_.debugger(), tensor_, tr("Measuring the tensor"),
                           [tensor = tensor_](const Progress& progress) { return tensor->figures(progress); });
    const TensorFigures figures = found ? *found : TensorFigures();
    const auto number = [](float value) { return QString::number(value, 'g', 4); };
    QStringList lines;
    if (figures.firstNonFinite)
        lines << tr("It holds %L1 NaN (drawn in pink) and %L2 infinite.").arg(figures.nans).arg(figures.infinities);
    if (!figures.counts.empty()) {
        lines << tr("The values run from %1 to %2, with mean %3 and norm %4.")
                     .arg(number(figures.least), number(figures.most), number(figures.mean), number(figures.norm));
    }
    figuresText_->setText(lines.join(' '));
    histogram_->setFigures(figures);
    toNonFinite_->setVisible(figures.firstNonFinite.has_value());
}

void TensorPanel::say(const QString& why) {
    drawn_ = {};
    axes_->hide();
    overview_.reset();
    view_->setChart({.whyEmpty = why.toStdString()});
    figuresText_->clear();
    histogram_->setFigures({});
    toNonFinite_->hide();
}

void TensorPanel::present(const Moment& moment) {
    const std::string& path = document().selection().part();
    const bool hasSubject = moment.record && !path.empty();
    controls_->setEnabled(hasSubject);
    if (!hasSubject) {
        tensor_.reset();
        name_->clear();
        return say(!moment.record ? shown(moment.whyNoStep)
                                  : tr("Press Step In (F11), or select a part in Inside, to see its tensor."));
    }
    offerOthers(moment);
    watch_->setChecked(std::ranges::count(insides_.debugger().watched(), path) > 0);
    pin_->setEnabled(insides_.debugger().isLive());
    name_->setText(shown(path));
    if (!openSelected(moment)) return;
    draw(moment);
    showFigures();
}

void TensorPanel::goToNonFinite() {
    const auto first = histogram_->figures().firstNonFinite;
    if (!tensor_ || !first) return;
    const StepItem item = tensor_->item();
    Shape at = rowMajorStrides(item.shape);
    for (size_t axis = 0; axis < at.size(); ++axis) at[axis] = *first / at[axis] % item.shape[axis];
    const auto cellOn = [&](std::optional<size_t> axis) { return axis ? item.origin[*axis] + at[*axis] : 0; };
    view_->goTo(cellOn(axes_->plane().across), cellOn(axes_->plane().down));
    axes_->setIndices(at);
}

void TensorPanel::keepAsBaseline() {
    if (!tensor_) return;
    const QString name = tr("%1 at step %2").arg(shown(tensor_->item().path)).arg(document().moment().step());
    Debugger& debugger = insides_.debugger();
    debugger.enqueue([&debugger, this, name, tensor = tensor_] {
        debugger.worker().start(
            tr("Reading the tensor"), [=, this, &debugger](const Progress& progress) -> Worker::Completion {
                return [=, this, &debugger,
                        kept = std::make_shared<const OpenTensor>(tensor->item(), tensor->whole(progress))] {
                    insides_.setBaseline({kept, name});
                    Q_EMIT debugger.announced(
                        tr("The baseline is %1. Any tensor can now be shown minus it.").arg(name));
                };
            });
    });
}

void TensorPanel::save() {
    const auto tensor = tensor_;
    if (!tensor) return;
    QFileDialog dialog(this, tr("Save the Tensor"), shown(tensor->item().path).replace('/', '.') + ".npy",
                       tr("NumPy (*.npy)"));
    dialog.setAcceptMode(QFileDialog::AcceptSave);
    dialog.setDefaultSuffix("npy");
    if (dialog.exec() != QDialog::Accepted) return;
    Debugger& debugger = insides_.debugger();
    debugger.enqueue([&debugger, tensor, name = dialog.selectedFiles().front()] {
        debugger.worker().start(tr("Saving"), [=, &debugger](const Progress& progress) -> Worker::Completion {
            writeNpy(pathOf(name), tensor->read(wholeWindow(tensor->item().shape), progress));
            return [=, &debugger] { Q_EMIT debugger.announced(tr("Saved to %1.").arg(name)); };
        });
    });
}

}  // namespace genscope::ui
