#include "core/engine/generate/sequence.h"

#include <algorithm>

namespace genscope {

void Sequence::append(const Segment& segment) {
    if (segment.row == rows()) rows_.emplace_back();
    const bool embeds = segment.kind == Segment::Kind::Embeddings;
    for (int64_t index = 0; index < lengthOf(segment); ++index) {
        rows_.at(segment.row)
            .push_back({embeds ? Origin::Embedding : Origin::Prompt, embeds ? kNoToken : segment.ids[index],
                        std::ssize(segments_), index});
    }
    segments_.push_back(std::make_shared<const Segment>(segment));
}

bool Sequence::dropFiller(int64_t row) {
    return std::erase_if(rows_[row], [](const Item& item) { return item.origin == Origin::Filler; }) > 0;
}

int64_t Sequence::length() const {
    int64_t longest = 0;
    for (const auto& items : rows_) longest = std::max(longest, std::ssize(items));
    return longest;
}

std::vector<int64_t> Sequence::padding() const {
    std::vector<int64_t> counts(rows_.size(), length());
    for (size_t index = 0; index < rows_.size(); ++index) counts[index] -= std::ssize(rows_[index]);
    return counts;
}

int64_t Sequence::lastSegmentOf(int64_t row) const {
    int64_t index = segmentCount() - 1;
    while (index >= 0 && segment(index).row != row) --index;
    return index;
}

std::span<const float> Sequence::embeddingOf(const Item& item) const {
    const FloatArray& rows = segment(item.segment).embeddings;
    return std::span(rows.values).subspan(item.segmentRow * rows.shape[1], rows.shape[1]);
}

}  // namespace genscope
