#pragma once

#include <QAbstractScrollArea>

#include "core/charts/token_flow.h"
#include "ui/panels/panel.h"

namespace genscope::ui {

class Legend;

/// The sequence as wrapped text, a chip for each token. Only the lines in sight are drawn.
class TokenStrip : public QAbstractScrollArea {
    Q_OBJECT

public:
    explicit TokenStrip(Document& document);

    void present(const Moment& moment);
    const TokenFlow& flow() const { return flow_; }
    QString labelOf(const Paragraph& paragraph, const Chip& chip) const;
    QPoint pointOf(size_t paragraph, size_t chip) const;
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
    using Visitor = std::function<void(const Paragraph&, const Chip&, const QRect&)>;

    int lineHeight() const { return fontMetrics().height() + 6; }
    int indent() const;
    int widthOf(const Paragraph& paragraph, const Chip& chip) const;
    void wrap();
    bool isMarked(const Paragraph& paragraph, const Chip& chip) const;
    void revealSelection();
    void visit(int line, const Visitor& visitor) const;
    void drawChip(QPainter& painter, const Paragraph& paragraph, const Chip& chip, const QRect& rect) const;

    Document& document_;
    Moment moment_;
    std::optional<Mark> marked_;  // by the finding that the user last went to
    TokenFlow flow_;
    std::vector<Line> lines_;
    mutable std::unordered_map<int64_t, int> widths_;
};

class TokenPanel : public Panel {
public:
    explicit TokenPanel(Document& document);

protected:
    void present(const Moment& moment) override { strip_->present(moment); }

private:
    TokenStrip* strip_;
};

}  // namespace genscope::ui
