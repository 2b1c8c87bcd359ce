#include "ui/widgets/highlighter.h"

#include <QRegularExpression>

#include "ui/widgets/theme.h"

namespace genscope::ui {
namespace {

/// Its groups are a comment, the start of a long string, a string, a keyword and a number.
QRegularExpression tokensOf(const QString& comment, const QString& keywords) {
    return QRegularExpression(QString(R"re((%1.*)|(""")|("(?:\\.|[^"\\])*"|'(?:\\.|[^'\\])*')|\b(%2)\b|\b(\d[\w.]*))re")
                                  .arg(comment, keywords));
}

}  // namespace

void Highlighter::highlightBlock(const QString& text) {
    static const QRegularExpression number(R"(^ *\d+)");
    static const QRegularExpression python = tokensOf(
        "#",
        "and|as|assert|async|await|break|class|continue|def|del|elif|else|except|False|finally|for|from|global|if|"
        "import|in|is|lambda|None|not|or|pass|raise|return|True|try|while|with|yield");
    static const QRegularExpression cpp =
        tokensOf("//", "auto|bool|class|const|else|for|if|namespace|override|private|public|return|static|void|while");
    const bool dark = theme::isDark();
    const QColor quoted(dark ? 0x7FD1A8 : 0x0A7048);
    const std::array<QColor, 6> colours{QColor(),
                                        theme::quietText(),
                                        quoted,
                                        quoted,
                                        QColor(dark ? 0x8CC4F5 : 0x0055A0),
                                        QColor(dark ? 0xE8B36A : 0x9A4F00)};
    auto at = static_cast<int>(number.match(text).capturedEnd());
    at = std::max(at, 0);
    setFormat(0, at, theme::quietText());
    bool isInLongString = previousBlockState() == 1;
    while (at < text.size()) {
        if (isInLongString) {
            const auto close = static_cast<int>(text.indexOf(R"(""")", at));
            isInLongString = close < 0;
            const int end = isInLongString ? static_cast<int>(text.size()) : close + 3;
            setFormat(at, end - at, quoted);
            at = end;
            continue;
        }
        const QRegularExpressionMatch found = (isPython_ ? python : cpp).match(text, at);
        if (!found.hasMatch()) break;
        setFormat(static_cast<int>(found.capturedStart()), static_cast<int>(found.capturedLength()),
                  colours.at(found.lastCapturedIndex()));
        isInLongString = found.lastCapturedIndex() == 2;
        at = static_cast<int>(found.capturedEnd());
    }
    setCurrentBlockState(isInLongString ? 1 : 0);
}

}  // namespace genscope::ui
