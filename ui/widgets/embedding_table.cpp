#include "ui/widgets/embedding_table.h"

#include "ui/state/embedding_recipe.h"
#include "ui/widgets/theme.h"

namespace genscope::ui {
namespace {

struct EmbeddingColumn {
    enum : std::uint8_t { Row, Length, Ratio, Nearest };
};

}  // namespace

EmbeddingTable::EmbeddingTable()
    : Table({tr("row"), tr("length"), tr("× usual"), tr("nearest tokens")}, EmbeddingColumn::Nearest) {
    headerItem()->setToolTip(EmbeddingColumn::Ratio,
                             tr("The row's norm divided by the median norm of the model's own embeddings"));
    headerItem()->setToolTip(EmbeddingColumn::Nearest,
                             tr("The tokens with the most similar embeddings, and their cosine similarities"));
}

void EmbeddingTable::list(const FloatArray& rows, int64_t firstRow, double usual) {
    clear();
    const int64_t count = rows.shape[0];
    for (int64_t row = 0; row < std::min(count, kMostRows); ++row) {
        const double length = lengthOfRow(rows, row);
        QTreeWidgetItem* item = add({QString::number(firstRow + row), QString::number(length, 'g', 3),
                                     usual > 0 ? QString::number(length / usual, 'f', 2) : QString()});
        if (usual > 0 && !isUsualScale(length / usual))
            item->setForeground(EmbeddingColumn::Ratio, theme::colourOf(Ink::Wrong));
    }
    if (count > kMostRows) add({tr("and %1 more").arg(count - kMostRows)})->setFirstColumnSpanned(true);
}

void EmbeddingTable::showNearest(const std::vector<TopK>& nearest, const TokenPieces& pieces) {
    for (int row = 0; row < std::min<int64_t>(std::ssize(nearest), topLevelItemCount()); ++row) {
        QStringList words;
        for (size_t rank = 0; rank < nearest[row].ids.size(); ++rank) {
            const int64_t id = nearest[row].ids[rank];
            words << QString("\"%1\" %2")
                         .arg(shown(pieces.contains(id) ? pieces.at(id) : "#" + std::to_string(id)),
                              QString::number(nearest[row].logits[rank], 'f', 2));
        }
        topLevelItem(row)->setText(EmbeddingColumn::Nearest, words.join(",  "));
    }
}

void EmbeddingTable::showWhyNoNearest(const std::string& cause) {
    if (topLevelItemCount() == 0) return;
    topLevelItem(0)->setText(EmbeddingColumn::Nearest, shown(cause));
    topLevelItem(0)->setToolTip(EmbeddingColumn::Nearest, toolTipOf(shown(cause)));
}

}  // namespace genscope::ui
