#pragma once

#include <QAbstractScrollArea>

#include "core/charts/token_flow.h"
#include "ui/panels/panel.h"

namespace genscope::ui {

/// The sequence as wrapped text, a chip for each token. Only the lines in sight are drawn.
class TokenStrip : public QAbstractScrollArea {
    Q_OBJECT

public:
    enum class Colouring : std::uint8_t { Origin, Probability, Entropy };

    explicit TokenStrip(Document& document);

    void present(const Moment& moment);
    const TokenFlow& flow() const { return flow_; }
    QString labelOf(const Paragraph& paragraph, const Chip& chip) const;
    QPoint pointOf(size_t paragraph, size_t chip) const;
    void setColouring(Colouring colouring);
    QColor colourOf(const Paragraph& paragraph, const Chip& chip) const;
    /// What the pointer shows over it: where it came from, and what else the model had in mind.
    QString describe(const Paragraph& paragraph, const Chip& chip) const;

    /// As the tokens spell it. With nothing selected, it is all of the text.
    QString selectedText() const;
    /// Selects the next place that holds this text, whatever its case. Gives which of how many that is.
    std::pair<int, int> find(const QString& text, bool movesOn);

    QSize sizeHint() const override { return {400, 2 * lineHeight() + 4}; }
    QSize minimumSizeHint() const override { return {100, lineHeight() + 2}; }

protected:
    void paintEvent(QPaintEvent* event) override;
    void resizeEvent(QResizeEvent* event) override;
    bool viewportEvent(QEvent* event) override;

private:
    struct Line {
        size_t paragraph;
        size_t firstChip;
        size_t endChip;
    };
    using At = std::pair<size_t, size_t>;  // a paragraph, and a chip of it
    using Visitor = std::function<void(const Paragraph&, const Chip&, const QRect&)>;

    int lineHeight() const { return fontMetrics().height() + 6; }
    int indent() const;
    /// Its width, and whether it ends a line.
    std::pair<int, bool> measure(const Paragraph& paragraph, const Chip& chip) const;
    void wrap();
    bool isMarked(const Paragraph& paragraph, const Chip& chip) const;
    std::string textOf(const Paragraph& paragraph, const Chip& chip) const;
    At placeOf(const Paragraph& paragraph, const Chip& chip) const;
    std::optional<At> nearestTo(QPoint point) const;
    void reveal(int line);
    void revealSelection();
    void visit(int line, const Visitor& visitor) const;
    void drawChip(QPainter& painter, const Paragraph& paragraph, const Chip& chip, const QRect& rect) const;

    Document& document_;
    Moment moment_;
    std::optional<Mark> marked_;  // by the finding that the user last went to
    Colouring colouring_ = Colouring::Origin;
    std::optional<At> anchor_;                   // where the pointer was pressed
    std::optional<std::pair<At, At>> selected_;  // the first and the last
    TokenFlow flow_;
    std::vector<Line> lines_;
    mutable std::unordered_map<int64_t, std::pair<int, bool>> widths_;  // by token, and whether it ends a line
};

}  // namespace genscope::ui
