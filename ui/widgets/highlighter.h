#pragma once

#include <QSyntaxHighlighter>

namespace genscope::ui {

/// Colours Python or C++ whose lines start with their numbers.
class Highlighter : public QSyntaxHighlighter {
public:
    using QSyntaxHighlighter::QSyntaxHighlighter;

    void setPython(bool isPython) { isPython_ = isPython; }

protected:
    void highlightBlock(const QString& text) override;

private:
    bool isPython_ = true;
};

}  // namespace genscope::ui
