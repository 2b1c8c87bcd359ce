#include "ui/window/manual.h"

#include <QCoreApplication>
#include <QDialog>
#include <QDir>
#include <QScreen>
#include <QTextBlock>
#include <QTextBrowser>
#include <QToolButton>
#include <QVBoxLayout>

namespace genscope::ui {
namespace {

constexpr int kWidth = 900;

/// Markdown gives a picture its own size, which is wider than the page.
void fitPictures(QTextDocument& page) {
    for (QTextBlock block = page.begin(); block.isValid(); block = block.next()) {
        for (const QTextLayout::FormatRange& part : block.textFormats()) {
            if (!part.format.isImageFormat()) continue;
            QTextImageFormat picture = part.format.toImageFormat();
            picture.setWidth(kWidth - 90);
            QTextCursor cursor(block);
            cursor.setPosition(block.position() + part.start);
            cursor.setPosition(block.position() + part.start + part.length, QTextCursor::KeepAnchor);
            cursor.setCharFormat(picture);
        }
    }
}

}  // namespace

void showManual(const QString& page, QWidget* parent) {
    auto* window = new QDialog(parent);
    auto* browser = new QTextBrowser;
    auto* back = new QToolButton;
    auto* layout = new QVBoxLayout(window);
    layout->addWidget(back);
    layout->addWidget(browser);
    back->setText(QObject::tr("Back"));
    back->setEnabled(false);
    browser->setOpenExternalLinks(true);
    QObject::connect(back, &QToolButton::clicked, browser, &QTextBrowser::backward);
    QObject::connect(browser, &QTextBrowser::backwardAvailable, back, &QWidget::setEnabled);
    QObject::connect(browser, &QTextBrowser::sourceChanged, browser, [browser] { fitPictures(*browser->document()); });
    const QString file = QDir::cleanPath(QCoreApplication::applicationDirPath() + "/../share/doc/genscope/" + page);
    if (QFile::exists(file)) {
        browser->setSource(QUrl::fromLocalFile(file));
    } else {
        browser->setPlainText(QObject::tr("The manual is not installed: %1 is missing.").arg(file));
    }
    window->setObjectName("manual");
    window->setWindowTitle(QObject::tr("genscope Manual"));
    window->setAttribute(Qt::WA_DeleteOnClose);
    window->resize(QSize(kWidth, 700).boundedTo(parent->screen()->availableSize()));
    window->show();
}

}  // namespace genscope::ui
