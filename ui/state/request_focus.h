#pragma once

#include "core/charts/moment.h"
#include "ui/state/worker.h"

namespace genscope::ui {

/// Narrows an inference server's step to one of its requests, whose steps it reads on another thread.
class RequestFocus : public QObject {
    Q_OBJECT

public:
    RequestFocus();

    /// The same moment as though `chosen` had run alone, without its record. Without a choice it keeps the last request
    /// while that is in the step. Its trace stays the whole one until the request has been read.
    Moment narrow(const Moment& whole, std::optional<int64_t> chosen);
    void clear();
    bool isBusy() const { return reader_.isBusy(); }

Q_SIGNALS:
    void changed();

private:
    void read(const TraceReader& whole, int64_t request);
    void catchUp(int64_t step);

    std::optional<int64_t> request_;  // that was last asked for
    std::shared_ptr<TraceReader> trace_;
    std::shared_ptr<const RunIndex> runIndex_;
    std::shared_ptr<const Verdict> wholeVerdict_, verdict_;
    std::string problem_;
    Worker reader_;
};

}  // namespace genscope::ui
