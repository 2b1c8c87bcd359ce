#include "ui/widgets/legend.h"

#include <QEvent>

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
        entries << QString("<nobr><span style='color:%1'>%2</span>&nbsp;%3</nobr>")
                       .arg(theme::colourOf(ink).name(), symbol, meaning.name);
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
