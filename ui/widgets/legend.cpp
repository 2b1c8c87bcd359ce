#include "ui/widgets/legend.h"

#include <QEvent>

#include "core/charts/colours.h"
#include "ui/widgets/theme.h"

namespace genscope::ui {

Legend::Legend() {
    setTextFormat(Qt::RichText);
    setWordWrap(true);
    setForegroundRole(QPalette::PlaceholderText);
}

void Legend::setInks(const std::vector<Ink>& inks) {
    if (inks == inks_) return;
    inks_ = inks;
    rebuild();
}

void Legend::rebuild() {
    QStringList entries;
    QStringList explanations;
    for (const Ink ink : inks_) {
        const InkMeaning meaning = meaningOf(ink);
        const QString symbol = ink == Ink::Expected                     ? "⬚"
                               : ink == Ink::Transfer                   ? "↕"
                               : ink == Ink::Norm || ink == Ink::Change ? "━"
                                                                        : "■";
        const auto swatch = [&](const QColor& colour) {
            return QString("<span style='color:%1'>%2</span>").arg(colour.name(), symbol);
        };
        const QString others = ink == Ink::Request ? swatch(tintColour(1)) + swatch(tintColour(2)) : QString();
        entries << QString("<nobr>%1%2&nbsp;%3</nobr>").arg(swatch(theme::colourOf(ink)), others, meaning.name);
        explanations << QString("<b>%1</b>: %2").arg(meaning.name, meaning.explanation);
    }
    setText(entries.join("&nbsp; "));
    setToolTip(explanations.join("<br>"));
}

void Legend::changeEvent(QEvent* event) {
    if (event->type() == QEvent::PaletteChange) rebuild();
    QLabel::changeEvent(event);
}

}  // namespace genscope::ui
