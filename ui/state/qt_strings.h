#pragma once

#include <QFile>
#include <string_view>

#include "core/base/error.h"
#include "core/base/strings.h"

/// Between the core's bytes and Qt's strings.
namespace genscope::ui {

inline QString shown(std::string_view text) {
    return QString::fromStdString(printable(text));
}

inline QString shownLines(std::string_view text) {
    return QString::fromStdString(printableLines(text));
}

/// A cause is written to follow a file's name.
inline QString sentenceOf(std::string_view cause) {
    const QString text = shown(cause);
    return text.left(1).toUpper() + text.mid(1) + (text.endsWith('.') ? "" : ".");
}

inline std::string pathOf(const QString& name) {
    return QFile::encodeName(name).toStdString();
}

}  // namespace genscope::ui
