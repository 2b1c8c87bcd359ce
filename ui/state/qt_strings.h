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

inline std::string pathOf(const QString& name) {
    return QFile::encodeName(name).toStdString();
}

}  // namespace genscope::ui
