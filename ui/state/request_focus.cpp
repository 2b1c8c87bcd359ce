#include "ui/state/request_focus.h"

#include <fmt/format.h>

#include "core/check/checker.h"

namespace genscope::ui {
namespace {

std::shared_ptr<const RunIndex> extended(RunIndex runIndex, const TraceReader& trace, int64_t from,
                                         const Progress& progress) {
    trace.scan({from, std::ssize(trace.steps())}, [&](const auto& step) {
        report(progress, 0, 1);
        runIndex.add(*step);
        return true;
    });
    runIndex.readRequests(trace);
    trace.disconnect();
    return std::make_shared<RunIndex>(std::move(runIndex));
}

}  // namespace

RequestFocus::RequestFocus() {
    connect(&reader_, &Worker::failed, this, [this](const QString& message) { problem_ = message.toStdString(); });
    connect(&reader_, &Worker::finished, this, &RequestFocus::changed);
}

void RequestFocus::clear() {
    reader_.cancel();
    request_.reset();
    trace_.reset();
    wholeVerdict_.reset();
    problem_.clear();
}

void RequestFocus::read(const TraceReader& whole, int64_t request) {
    clear();
    if (reader_.isBusy()) return;  // `changed` asks again
    request_ = request;
    reader_.start(
        {}, [=, this, path = whole.path(), branch = whole.branch()](const Progress& progress) -> Worker::Completion {
            const auto trace = std::make_shared<TraceReader>(path, branch, request, progress);
            return [=, this, runIndex = extended({}, *trace, 0, progress)] {
                if (request_ != request) return;
                trace_ = trace;
                runIndex_ = runIndex;
            };
        });
}

void RequestFocus::catchUp(int64_t step) {
    const int64_t known = std::ssize(trace_->steps());
    if (step >= known && trace_->refresh()) runIndex_ = extended(*runIndex_, *trace_, known, {});
}

Moment RequestFocus::narrow(const Moment& whole, std::optional<int64_t> chosen) {
    const auto& sequences = whole.record->sequences;
    const auto isInStep = [&](std::optional<int64_t> request) {
        return request && std::ranges::count(sequences, request, &SequenceRecord::request) > 0;
    };
    Moment alone = whole;
    alone.whole = std::make_shared<Moment>(whole);
    alone.record = nullptr;
    alone.request = chosen ? chosen : isInStep(request_) ? request_ : sequences[0].request;
    alone.whyNoStep = "The trace holds no request of this step.";
    if (!alone.request) return alone;
    if (alone.request != request_) read(*whole.trace, *alone.request);
    alone.whyNoStep = problem_.empty() ? fmt::format("Reading request {}…", *alone.request) : problem_;
    if (!trace_) return alone;
    catchUp(whole.step());
    if (std::exchange(wholeVerdict_, whole.verdict) != whole.verdict)
        verdict_ = std::make_shared<Verdict>(verdictOn(*whole.verdict, {*alone.request}));
    alone.trace = trace_;
    alone.runIndex = runIndex_;
    alone.verdict = verdict_;
    alone.whyNoStep = fmt::format("Request {} did not run in this step. Click another in Lanes.", *alone.request);
    return alone;
}

}  // namespace genscope::ui
