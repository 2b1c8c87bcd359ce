#include "ui/window/report_dialog.h"

#include <QDialog>
#include <QDialogButtonBox>
#include <QFontDatabase>
#include <QPlainTextEdit>
#include <QPushButton>
#include <QVBoxLayout>

#include "ui/widgets/text.h"

namespace genscope::ui {

ReportAnswer askToPassOn(const ReportPreview& preview, QString& description, QWidget* parent) {
    QDialog dialog(parent);
    dialog.setWindowTitle(QObject::tr("What This Report Holds"));
    dialog.resize(760, 520);
    QLabel* holds = plainLabel(preview.holds.join("\n\n"));
    holds->setObjectName("holds");
    holds->setWordWrap(true);
    auto* own = new QPlainTextEdit(description);
    own->setObjectName("description");
    own->setPlaceholderText(QObject::tr("What did you expect, and what happened? The report opens with these words."));
    own->setFixedHeight(4 * own->fontMetrics().lineSpacing());
    own->setTabChangesFocus(true);
    QObject::connect(own, &QPlainTextEdit::textChanged, &dialog, [&] { description = own->toPlainText().trimmed(); });
    auto* text = new QPlainTextEdit(preview.markdown);
    text->setReadOnly(true);
    text->setFont(QFontDatabase::systemFont(QFontDatabase::FixedFont));
    auto* buttons = new QDialogButtonBox(QDialogButtonBox::Ok | QDialogButtonBox::Cancel);
    buttons->button(QDialogButtonBox::Ok)->setText(preview.verb);
    QObject::connect(buttons, &QDialogButtonBox::accepted, &dialog, &QDialog::accept);
    QObject::connect(buttons, &QDialogButtonBox::rejected, &dialog, &QDialog::reject);
    if (preview.mayGrow) {
        QPushButton* grow = buttons->addButton(QObject::tr("Include &Everything…"), QDialogButtonBox::ResetRole);
        grow->setObjectName("includeEverything");
        grow->setToolTip(QObject::tr("Every request and branch, and the whole script. Secrets stay masked"));
        QObject::connect(grow, &QPushButton::clicked, &dialog,
                         [&] { dialog.done(static_cast<int>(ReportAnswer::MakeFull)); });
    }
    auto* column = new QVBoxLayout(&dialog);
    for (QWidget* widget : std::initializer_list<QWidget*>{own, holds, text, buttons}) column->addWidget(widget);
    buttons->button(QDialogButtonBox::Ok)->setFocus();
    static_assert(static_cast<int>(ReportAnswer::Accept) == QDialog::Accepted);
    return static_cast<ReportAnswer>(dialog.exec());
}

}  // namespace genscope::ui
