#include "ui/panels/token_panel.h"

#include <QComboBox>
#include <QLineEdit>

#include "ui/widgets/legend.h"
#include "ui/widgets/text.h"

namespace genscope::ui {

TokenPanel::TokenPanel(Document& document) : Panel(document), strip_(new TokenStrip(document)), search_(new QLineEdit) {
    auto* colouring = new QComboBox;
    auto* legend = new Legend;
    QLabel* key = plainLabel();
    QLabel* count = plainLabel();
    colouring->setObjectName("colouring");
    colouring->addItems({tr("origin"), tr("probability"), tr("entropy")});
    colouring->setToolTip(tr("What the colours show"));
    legend->setInks({Ink::Prompt, Ink::Embedding, Ink::Generated, Ink::Padding});
    key->setWordWrap(true);
    key->setForegroundRole(QPalette::PlaceholderText);
    key->hide();
    count->setObjectName("matches");
    count->hide();
    search_->setObjectName("searchText");
    search_->setPlaceholderText(tr("Find (Ctrl+F)"));
    search_->setToolTip(tr("Enter goes to the next place"));
    auto* side = new QWidget;
    side->setFixedWidth(fontMetrics().horizontalAdvance("probability    Find (Ctrl+F)        "));
    auto* controls = new QGridLayout(side);
    controls->setContentsMargins(0, 0, 0, 0);
    controls->setSpacing(2);
    controls->addWidget(colouring, 0, 0);
    controls->addWidget(search_, 0, 1);
    controls->addWidget(count, 0, 2);
    for (QLabel* label : std::initializer_list<QLabel*>{legend, key}) {
        label->setSizePolicy(QSizePolicy::Ignored, QSizePolicy::Ignored);
        label->setAlignment(Qt::AlignTop);
        controls->addWidget(label, 1, 0, 1, 3);
    }
    controls->setRowStretch(1, 1);
    auto* line = new QHBoxLayout;
    line->addWidget(strip_, 1);
    line->addWidget(side);
    column().addLayout(line);

    connect(colouring, &QComboBox::currentIndexChanged, this, [=, this](int index) {
        const auto way = static_cast<TokenStrip::Colouring>(index);
        strip_->setColouring(way);
        legend->setVisible(way == TokenStrip::Colouring::Origin);
        key->setVisible(way != TokenStrip::Colouring::Origin);
        key->setText(way == TokenStrip::Colouring::Probability ? tr("Darker was less likely.")
                                                               : tr("Darker had more choice."));
    });
    const auto find = [=, this](bool movesOn) {
        const auto [which, all] = strip_->find(search_->text(), movesOn);
        count->setVisible(!search_->text().isEmpty());
        count->setText(all == 0 ? tr("none") : tr("%1/%2").arg(which).arg(all));
    };
    connect(search_, &QLineEdit::textChanged, this, [find] { find(false); });
    connect(&document, &Document::momentChanged, search_, [this, count, searched = Path()]() mutable {
        const Path path = this->document().trace() != nullptr ? this->document().trace()->path() : Path();
        if (std::exchange(searched, path) != path) count->hide();
    });
    connect(search_, &QLineEdit::returnPressed, this, [find] { find(true); });
}

void TokenPanel::startSearch() {
    search_->setFocus(Qt::ShortcutFocusReason);
    search_->selectAll();
}

}  // namespace genscope::ui
