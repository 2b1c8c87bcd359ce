#include "ui/state/input_list.h"

#include <algorithm>

#include "core/target/chat.h"

namespace genscope::ui {

class InputList::Change : public QUndoCommand {
public:
    Change(const QString& what, InputList& list, Entries entries)
        : QUndoCommand(what), list_(list), other_(std::move(entries)) {}

    void undo() override { redo(); }
    void redo() override {
        std::swap(list_.entries_, other_);
        Q_EMIT list_.changed();
    }

private:
    InputList& list_;
    Entries other_;
};

std::vector<Segment> InputList::segments() const {
    std::vector<Segment> copies;
    copies.reserve(entries_.size());
    for (const auto& entry : entries_) copies.push_back(*entry);
    return copies;
}

void InputList::add(Segment segment) {
    Entries entries = isSample() && segment.row == 0 ? Entries() : entries_;
    const auto followsSystem = [&](const auto& entry) {
        return entry->row == segment.row && !entry->role.empty() && entry->role != role::kSystem;
    };
    auto place = segment.role == role::kSystem ? std::ranges::find_if(entries, followsSystem) : entries.end();
    // Embeddings that open the user's turn stay in it.
    while (place != entries.end() && place != entries.begin() && (*(place - 1))->row == segment.row &&
           (*(place - 1))->kind == Segment::Kind::Embeddings && (*(place - 1))->role.empty())
        --place;
    entries.insert(place, std::make_shared<const Segment>(std::move(segment)));
    change(tr("Add Input"), std::move(entries));
}

void InputList::change(const QString& what, Entries entries) {
    std::ranges::stable_sort(entries, {}, [](const auto& entry) { return entry->row; });
    if (entries != entries_) undoStack_.push(new Change(what, *this, std::move(entries)));
}

void InputList::reset(const std::vector<Segment>& segments, bool isSample) {
    entries_.clear();
    for (Segment segment : segments) {
        // Turns wait as they were typed, and go through the template anew.
        if (segment.role == role::kTemplate) continue;
        if (segment.kind == Segment::Kind::Text && !segment.role.empty()) segment.ids.clear();
        entries_.push_back(std::make_shared<const Segment>(std::move(segment)));
    }
    sample_ = isSample && !entries_.empty() ? entries_.front() : nullptr;
    undoStack_.clear();
    Q_EMIT changed();
}

void InputList::markFed(const Entries& fed) {
    if (fed.empty()) return;
    std::erase_if(entries_, [&](const auto& entry) { return std::ranges::count(fed, entry) > 0; });
    undoStack_.clear();
    Q_EMIT changed();
}

}  // namespace genscope::ui
