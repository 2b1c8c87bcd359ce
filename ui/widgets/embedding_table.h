#pragma once

#include "core/trace/records.h"
#include "ui/widgets/table.h"

namespace genscope::ui {

/// The first rows of a block of embeddings: how long each is, and which tokens are nearest to it.
class EmbeddingTable : public Table {
public:
    static constexpr int64_t kMostRows = 128;

    EmbeddingTable();

    /// `usual` is the length of the model's own embeddings, or 0 if that is not known.
    void list(const FloatArray& rows, int64_t firstRow, double usual);
    void showNearest(const std::vector<TopK>& nearest, const TokenPieces& pieces);
    void showWhyNoNearest(const std::string& cause);
};

}  // namespace genscope::ui
