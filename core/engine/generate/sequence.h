#pragma once

#include <memory>
#include <span>
#include <vector>

#include "core/trace/records.h"

namespace genscope {

/// One position of a row: a token, or a row of embeddings.
struct Item {
    Origin origin = Origin::Padding;
    int64_t id = 0;
    int64_t segment = -1;
    int64_t segmentRow = 0;

    bool operator==(const Item&) const = default;
};

/// All that has been given and generated, in rows that are padded on the left to one length.
class Sequence {
public:
    /// To the segment's row, which may be the first one that does not exist yet.
    void append(const Segment& segment);
    void append(int64_t row, Item item) { rows_[row].push_back(item); }

    /// Removes the filler that followed the row's end. Returns whether there was any.
    bool dropFiller(int64_t row);

    int64_t rows() const { return std::ssize(rows_); }
    int64_t length() const;
    std::span<const Item> row(int64_t index) const { return rows_[index]; }
    /// Of each row.
    std::vector<int64_t> padding() const;

    int64_t segmentCount() const { return std::ssize(segments_); }
    const Segment& segment(int64_t index) const { return *segments_[index]; }
    /// Its number is also that of the request which the row is answering.
    int64_t lastSegmentOf(int64_t row) const;
    std::span<const float> embeddingOf(const Item& item) const;

private:
    std::vector<std::vector<Item>> rows_;
    std::vector<std::shared_ptr<const Segment>> segments_;  // shared, so that a copy is cheap
};

}  // namespace genscope
