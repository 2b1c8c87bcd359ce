#include "ui/state/insides.h"

#include "core/charts/chart.h"

namespace genscope::ui {
namespace {

constexpr int64_t kMostPinnedValues = int64_t{1} << 24;

std::vector<SavedTensor> pinnedAt(const StepKey& key) {
    return TraceReader(key.trace, key.place.branch).attachments<SavedTensor>(only(key.place.step));
}

StepItems pinnedItems(const StepKey& key) {
    StepItems found;
    for (SavedTensor& each : pinnedAt(key)) {
        if (std::ranges::count(found.items, each.item.path, &StepItem::path) > 0) continue;
        each.item.label = each.item.path;
        each.item.parent.reset();
        each.item.layer.reset();
        found.items.push_back(std::move(each.item));
    }
    return found;
}

bool isRun(const StepItem& item) {
    return item.kind == "module" || item.kind == "operation" || item.kind == "cache";
}

const StepItem* layerIn(const StepItems& inside, int64_t layer) {
    const auto found = std::ranges::find(inside.items, layer, &StepItem::layer);
    return found == inside.items.end() ? nullptr : &*found;
}

/// The line's last result in that layer, or else in the first layer that ran it.
const StepItem* madeAt(const StepItems& inside, const SourcePlace& line, int64_t layer) {
    const StepItem* found = nullptr;
    for (const StepItem& item : inside.items) {
        const bool isThere = isRun(item) && item.place && item.place->line == line.line &&
                             Path(item.place->file).filename() == Path(line.file).filename();
        if (isThere && (found == nullptr || item.layer == layer || item.layer == found->layer)) found = &item;
    }
    return found;
}

}  // namespace

Insides::Insides(Debugger& debugger) : debugger_(debugger) {
    connect(&debugger, &Debugger::changed, this, &Insides::follow, Qt::QueuedConnection);
    connect(&debugger.document(), &Document::momentChanged, this, &Insides::follow, Qt::QueuedConnection);
    connect(&debugger, &Debugger::replaced, this, [this] { debugger_.document().selection().setPart(""); });
    connect(&debugger.document(), &Document::findingSelected, this, [this](const Finding& finding) {
        if (!finding.places.empty()) debugger_.document().selection().setPart("");
    });
    connect(&debugger, &Debugger::failed, this, [this] { waitingSteps_ = 0; });
}

std::shared_ptr<const StepItems> Insides::items() {
    if (!debugger_.document().moment().record) return nullptr;
    const StepKey key = StepKey::of(debugger_);
    auto found = items_.get(debugger_, key, tr("Reading the step"),
                            [key, target = debugger_.target()](const Progress& progress) {
                                return target ? target->items(key.place, progress) : pinnedItems(key);
                            });
    if (found && found != followed_) QMetaObject::invokeMethod(this, &Insides::follow, Qt::QueuedConnection);
    if (found) latest_ = {key, found};
    return found;
}

QString Insides::whyNone() {
    const Moment& moment = debugger_.document().moment();
    if (!moment.record) return shown(moment.whyNoStep);
    const auto inside = items();
    if (!inside) return items_.whyNone(debugger_, StepKey::of(debugger_));
    if (debugger_.isLive()) return shown(inside->remark);
    return debugger_.canGoOn()
               ? tr("The trace holds only the tensors that were pinned. Step In (F11) loads the model.")
               : tr("A recording holds only the tensors that were pinned. To step into a layer, drop the "
                    "script itself on the window.");
}

std::optional<StepItem> Insides::selected() {
    const auto inside = items();
    if (!inside) return std::nullopt;
    const auto found = std::ranges::find(inside->items, debugger_.document().selection().part(), &StepItem::path);
    return found == inside->items.end() ? std::nullopt : std::optional(*found);
}

void Insides::select(const StepItem& item) {
    Selection& selection = debugger_.document().selection();
    if (item.layer) selection.setLayer(layer_ = *item.layer);
    selection.setPart(item.path);
    if (item.place) selection.setLine(item.place);
}

Insides::Opener Insides::opener() const {
    return [target = debugger_.target()](const StepKey& key, const std::string& path, const Progress& progress) {
        if (target) return OpenTensor(target, key.place, path, progress);
        for (SavedTensor& each : pinnedAt(key)) {
            if (each.item.path == path) return OpenTensor(std::move(each.item), std::move(each.values));
        }
        throw InputError(path, "it is not pinned to step " + std::to_string(key.place.step));
    };
}

/// The selected part stays selected from step to step, and from layer to layer.
void Insides::follow() {
    const Selection& selection = debugger_.document().selection();
    if (waitingSteps_ > 0 && debugger_.isIdle() && debugger_.document().moment().step() == selection.step()) {
        const auto inside = items();
        if (inside) {
            for (; waitingSteps_ > 0; --waitingSteps_) enter(*inside);
        } else if (debugger_.isIdle()) {
            waitingSteps_ = 0;
        }
    }
    if (!debugger_.document().moment().record || latest_.first != StepKey::of(debugger_)) return;
    const bool isOtherStep = std::exchange(followed_, latest_.second) != latest_.second;
    const bool isOtherLayer = std::exchange(layer_, selection.layer()) != selection.layer();
    const auto item = selected();
    if (!item || !(isOtherStep || isOtherLayer)) return;
    const StepItem* from = item->layer ? layerIn(*followed_, *item->layer) : nullptr;
    const StepItem* to = layerIn(*followed_, layer_);
    if (from == nullptr || to == nullptr || from == to) {
        if (isOtherStep && !selection.line()) select(*item);
        return;
    }
    const auto twin = std::ranges::find(followed_->items,
                                        to->path + item->path.substr(std::min(from->path.size(), item->path.size())),
                                        &StepItem::path);
    select(twin == followed_->items.end() ? *to : *twin);
}

void Insides::enter(const StepItems& inside) {
    const auto& all = inside.items;
    const auto own = std::ranges::find(all, debugger_.document().selection().part(), &StepItem::path);
    if (own == all.end() || isOfStack(*own)) {
        const Selection& selection = debugger_.document().selection();
        if (const StepItem* item = selection.line() ? madeAt(inside, *selection.line(), selection.layer()) : nullptr)
            return select(*item);
        const StepItem* layer = layerIn(inside, selection.layer());
        const auto first = std::ranges::find_if_not(all, isOfStack);
        if (layer != nullptr || first != all.end()) select(layer != nullptr ? *layer : *first);
    } else if (const auto next = std::find_if(own + 1, all.end(), isRun); next != all.end()) {
        select(*next);
    }
}

void Insides::stepIn() {
    Q_EMIT entered();
    debugger_.stepper().pause();
    ++waitingSteps_;
    if (debugger_.place().step < 0 && waitingSteps_ == 1) debugger_.stepper().step();
    if (!debugger_.isLive() && debugger_.canGoOn()) debugger_.whenLive([] {});
    follow();
}

void Insides::stepInAt(const SourcePlace& line) {
    debugger_.document().selection().setPart("");
    debugger_.document().selection().setLine(line);
    stepIn();
}

void Insides::stepOut() {
    waitingSteps_ = 0;
    const auto item = selected();
    const auto inside = items();
    const StepItem* parent = item && item->parent ? &inside->items[*item->parent] : nullptr;
    // The step comes after a layer, whatever holds the layers.
    if (parent != nullptr && parent->layer == item->layer && parent->parent) return select(*parent);
    debugger_.document().selection().setPart("");
    debugger_.document().selection().setLine(std::nullopt);
    Q_EMIT left();
}

void Insides::pin(const std::string& path) {
    debugger_.enqueue([this, path] {
        if (!debugger_.document().moment().record) return;
        debugger_.worker().start(
            tr("Pinning"),
            [=, this, key = StepKey::of(debugger_), open = opener()](const Progress& progress) -> Worker::Completion {
                const OpenTensor tensor = open(key, path, progress);
                const auto row = std::make_shared<Attached>(
                    Attached::of(SavedTensor{tensor.item(), tensor.whole(progress, kMostPinnedValues)}));
                return [=, this] {
                    debugger_.attach(key.place.step, std::move(*row));
                    Q_EMIT debugger_.announced(tr("%1 is pinned to step %2, so the trace and its reports hold it.")
                                                   .arg(shown(path))
                                                   .arg(key.place.step));
                };
            });
    });
}

}  // namespace genscope::ui
