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

/// Shows what a report holds, before it leaves the window. The user may write the `description` that it opens with.
ReportAnswer askToPassOn(const ReportPreview& preview, QString& description, QWidget* parent);

}  // namespace genscope::ui
