#include "ui/window/manual.h"

#include <QCoreApplication>
#include <QDialog>
#include <QDir>
#include <QDirIterator>
#include <QLineEdit>
#include <QScreen>
#include <QTextBlock>
#include <QTextBrowser>
#include <QToolButton>
#include <QVBoxLayout>

#include "ui/widgets/table.h"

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

QString manualFolder() {
    return QDir::cleanPath(QCoreApplication::applicationDirPath() + "/../share/doc/genscope");
}

/// The paragraphs that hold all the words, those of a page or a section that is named for them first.
void search(const QString& query, Table& results) {
    constexpr int kMostListed = 60;
    constexpr int kLettersAround = 70;
    const QStringList words = query.split(' ', Qt::SkipEmptyParts);
    const auto isIn = [&](const QString& text) {
        return std::ranges::all_of(words,
                                   [&](const QString& word) { return text.contains(word, Qt::CaseInsensitive); });
    };
    results.clear();
    QDirIterator pages(manualFolder(), {"*.md"}, QDir::Files,
                       QDirIterator::Subdirectories | QDirIterator::FollowSymlinks);
    int named = 0;
    while (pages.hasNext() && !words.isEmpty()) {
        QFile file(pages.next());
        if (!file.open(QIODevice::ReadOnly)) continue;
        const QString source = QString::fromUtf8(file.readAll());
        if (!isIn(source)) continue;
        QTextDocument page;
        page.setMarkdown(source);
        QString heading;
        for (QTextBlock block = page.begin(); block.isValid(); block = block.next()) {
            const QString text = block.text();
            const bool isHeading = block.blockFormat().headingLevel() > 0;
            if (isHeading) heading = block == page.begin() ? text : page.begin().text() + " ▸ " + text;
            if (!isIn(text) || (!isHeading && results.topLevelItemCount() >= kMostListed)) continue;
            const qsizetype from =
                std::max<qsizetype>(text.indexOf(words[0], 0, Qt::CaseInsensitive) - kLettersAround, 0);
            auto* line = new QTreeWidgetItem({heading, isHeading ? QString() : (from > 0 ? "…" : "") + text.mid(from)});
            line->setData(0, Qt::UserRole, file.fileName());
            line->setData(1, Qt::UserRole, block.blockNumber());
            results.insertTopLevelItem(isHeading ? named++ : results.topLevelItemCount(), line);
        }
    }
}

}  // namespace

void showManual(const QString& page, QWidget* parent) {
    auto* window = new QDialog(parent);
    auto* browser = new QTextBrowser;
    auto* back = new QToolButton;
    auto* layout = new QVBoxLayout(window);
    auto* query = new QLineEdit;
    auto* results = new Table({{}, {}}, 1);
    auto* top = new QHBoxLayout;
    top->addWidget(back);
    top->addWidget(query, 1);
    layout->addLayout(top);
    layout->addWidget(results, 1);
    layout->addWidget(browser, 2);
    query->setObjectName("searchManual");
    query->setPlaceholderText(QObject::tr("Search the manual"));
    query->setClearButtonEnabled(true);
    query->setFocus();
    results->setHeaderHidden(true);
    results->setWhyEmpty(QObject::tr("No paragraph of the manual has all of those words."));
    results->hide();
    QObject::connect(query, &QLineEdit::textChanged, results, [results](const QString& text) {
        constexpr int kFewestLetters = 3;
        results->setVisible(text.trimmed().size() >= kFewestLetters);
        if (!results->isHidden()) search(text, *results);
    });
    QObject::connect(query, &QLineEdit::returnPressed, results,
                     [results] { results->setCurrentItem(results->topLevelItem(0)); });
    QObject::connect(results, &QTreeWidget::currentItemChanged, browser, [browser](const QTreeWidgetItem* line) {
        if (line == nullptr) return;
        browser->setSource(QUrl::fromLocalFile(line->data(0, Qt::UserRole).toString()));
        QTextCursor found(browser->document()->findBlockByNumber(line->data(1, Qt::UserRole).toInt()));
        found.movePosition(QTextCursor::EndOfBlock, QTextCursor::KeepAnchor);
        browser->setTextCursor(found);
    });
    back->setText(QObject::tr("Back"));
    back->setEnabled(false);
    browser->setOpenExternalLinks(true);
    QObject::connect(back, &QToolButton::clicked, browser, &QTextBrowser::backward);
    QObject::connect(browser, &QTextBrowser::backwardAvailable, back, &QWidget::setEnabled);
    QObject::connect(browser, &QTextBrowser::sourceChanged, browser, [browser] { fitPictures(*browser->document()); });
    const QString file = manualFolder() + "/" + page;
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
