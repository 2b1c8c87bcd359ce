#pragma once

#include "core/base/error.h"
#include "ui/state/input_list.h"

/// What the embedding workbench does to rows and segments, without any widget.
namespace genscope::ui {

/// How a segment is made from the rows that were read.
struct Recipe {
    std::shared_ptr<const Segment> original;
    Path file;  // empty if the rows were made here
    Range rows;
    double factor = 1;
    std::optional<double> length;  // of every row, before the factor

    Segment cook(int64_t row) const;
    bool operator==(const Recipe&) const = default;
};

double lengthOfRow(const FloatArray& rows, int64_t row);

/// Gaussian rows, about as long as the model's embeddings.
Segment prefixFromNoise(const ModelInfo& model, int64_t rows, std::uint64_t seed);

/// Moves `entry` to where `placeholder` first stands in the text or ids among `entries`. Throws `InputError` if
/// nowhere.
InputList::Entries inPlaceOf(InputList::Entries entries, const std::shared_ptr<const Segment>& entry,
                             const std::string& placeholder);

}  // namespace genscope::ui
