#pragma once

#include <QTimer>

#include "core/base/scratch.h"
#include "ui/state/held_trace.h"
#include "ui/state/worker.h"

namespace genscope::ui {

class Debugger;

/// Notices when the file on view is recorded again. A copy of the earlier run then stays on view until the new one has
/// a step, since a program removes its old trace long before it has loaded its model.
class RerunWatch : public QObject {
    Q_OBJECT

public:
    explicit RerunWatch(Debugger& debugger);

    /// Null when the trace on view is a live session's.
    void watch(std::shared_ptr<HeldTrace> file);
    /// If the file has been replaced and no command is under way, queues what follows from that.
    void look();

Q_SIGNALS:
    void vanished(const QString& name, bool isKept);
    /// The new run is on view. `earlierTrace` is empty if the one before could not be kept.
    void reopened(const QString& name, const QString& earlierTrace);

private:
    struct Copy {
        ScratchFolder folder;
        Path trace;
    };

    void keepEarlierRun();
    void tryNewRun();
    void openNewRun();

    Debugger& debugger_;
    std::shared_ptr<HeldTrace> file_;
    Path awaited_;
    std::shared_ptr<Copy> kept_;      // of the run that `awaited_` held
    std::shared_ptr<Copy> compared_;  // the last one to be offered for comparison
    QTimer timer_;
    Worker reader_;
};

}  // namespace genscope::ui
