#pragma once

#include <sys/stat.h>

#include "core/base/error.h"

namespace genscope::ui {

/// Holds on to a trace's file and its log, so that they can still be copied once a later run has taken their names.
class HeldTrace {
public:
    explicit HeldTrace(Path path);
    ~HeldTrace();
    HeldTrace(const HeldTrace&) = delete;
    HeldTrace& operator=(const HeldTrace&) = delete;

    const Path& path() const { return path_; }
    /// Whether the path no longer leads to this run. Once it is true, it stays so.
    bool isReplaced();
    /// Gives the copy, which is named for the time of the run. Throws if the file was overwritten where it lay, as
    /// `cp` does, or was removed by another machine.
    Path copyInto(const Path& folder) const;

private:
    Path path_;
    int file_ = -1;
    int log_ = -1;
    struct stat seen_{};
    bool wasAtRest_ = false;  // so any change to it is no writer's next step
    bool isReplaced_ = false;
    bool isOverwritten_ = false;
};

}  // namespace genscope::ui
