#include "ui/state/input_list.h"

#include <algorithm>

#include "core/target/chat.h"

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
    const auto followsSystem = [&](const auto& block) {
        return block->row == segment.row && !block->role.empty() && block->role != role::kSystem;
    };
    auto place = segment.role == role::kSystem ? std::ranges::find_if(blocks, followsSystem) : blocks.end();
    // Embeddings that open the user's turn stay in it.
    while (place != blocks.end() && place != blocks.begin() && (*(place - 1))->row == segment.row &&
           (*(place - 1))->kind == Segment::Kind::Embeddings && (*(place - 1))->role.empty())
        --place;
    blocks.insert(place, std::make_shared<const Segment>(std::move(segment)));
    change(tr("Add Input"), std::move(blocks));
}

void InputList::change(const QString& what, Blocks blocks) {
    std::ranges::stable_sort(blocks, {}, [](const auto& block) { return block->row; });
    if (blocks != blocks_) undoStack_.push(new Change(what, *this, std::move(blocks)));
}

void InputList::reset(const std::vector<Segment>& segments, bool isSample) {
    blocks_.clear();
    for (Segment segment : segments) {
        // Turns wait as they were typed, and go through the template anew.
        if (segment.role == role::kTemplate) continue;
        if (segment.kind == Segment::Kind::Text && !segment.role.empty()) segment.ids.clear();
        blocks_.push_back(std::make_shared<const Segment>(std::move(segment)));
    }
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
