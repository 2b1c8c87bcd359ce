#pragma once

#include <QString>
#include <QStringList>

class QWidget;

namespace genscope::ui {

enum class ReportAnswer : std::uint8_t { Cancel, Accept, MakeFull };

struct ReportPreview {
    QStringList holds;
    QString markdown;
    QString verb;  // for the button that accepts it
    bool mayGrow = false;
};

/// Shows what a report holds, before it leaves the window.
ReportAnswer askToPassOn(const ReportPreview& preview, QWidget* parent);

}  // namespace genscope::ui
