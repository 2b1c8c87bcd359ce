#include "ui/state/input_list.h"

#include <algorithm>

namespace genscope::ui {

class InputList::Change : public QUndoCommand {
public:
    Change(const QString& what, InputList& list, Blocks blocks)
        : QUndoCommand(what), list_(list), other_(std::move(blocks)) {}

    void undo() override { redo(); }
    void redo() override {
        std::swap(list_.blocks_, other_);
        Q_EMIT list_.changed();
    }

private:
    InputList& list_;
    Blocks other_;
};

std::vector<Segment> InputList::segments() const {
    std::vector<Segment> copies;
    copies.reserve(blocks_.size());
    for (const auto& block : blocks_) copies.push_back(*block);
    return copies;
}

void InputList::add(Segment segment) {
    Blocks blocks = isSample() && segment.row == 0 ? Blocks() : blocks_;
    blocks.push_back(std::make_shared<const Segment>(std::move(segment)));
    change(tr("Add Input"), std::move(blocks));
}

void InputList::change(const QString& what, Blocks blocks) {
    std::ranges::stable_sort(blocks, {}, [](const auto& block) { return block->row; });
    if (blocks != blocks_) undoStack_.push(new Change(what, *this, std::move(blocks)));
}

void InputList::reset(const std::vector<Segment>& segments, bool isSample) {
    blocks_.clear();
    for (const Segment& segment : segments) blocks_.push_back(std::make_shared<const Segment>(segment));
    sample_ = isSample && !blocks_.empty() ? blocks_.front() : nullptr;
    undoStack_.clear();
    Q_EMIT changed();
}

void InputList::markFed(const Blocks& fed) {
    if (fed.empty()) return;
    std::erase_if(blocks_, [&](const auto& block) { return std::ranges::count(fed, block) > 0; });
    undoStack_.clear();
    Q_EMIT changed();
}

}  // namespace genscope::ui
