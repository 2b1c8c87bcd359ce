#include "ui/panels/log_panel.h"

#include <QTime>

#include "core/base/log.h"
#include "ui/widgets/text.h"

namespace genscope::ui {

LogPanel::LogPanel() {
    constexpr int kMostLines = 2000;
    setReadOnly(true);
    setFrameShape(QFrame::NoFrame);
    setMaximumBlockCount(kMostLines);
    setPlaceholderText(tr("Nothing has been logged."));
    log::listen([this](std::string_view line) {
        const QString stamped = QTime::currentTime().toString("HH:mm:ss  ") + shown(line);
        QMetaObject::invokeMethod(this, [this, stamped] { appendPlainText(stamped); }, Qt::QueuedConnection);
    });
}

LogPanel::~LogPanel() {
    log::listen({});
}

}  // namespace genscope::ui
