#include "core/session/headless_debugger.h"

#include <fmt/format.h>

#include "core/session/branching.h"
#include "core/session/starting.h"
#include "core/target/resume.h"

namespace genscope {

HeadlessDebugger::HeadlessDebugger(const HostPointer& host, const Path& trace)
    : host_(host), opened_(fetchTrace(*host, trace)) {
    const auto opened = openTrace(opened_.copy);
    opened->requireSteps();
    read(opened->path(), opened->branch());
    verdict({});
    const Finding* first = leadingFinding(verdictOfBranch());
    step_ =
        std::clamp(first != nullptr ? first->step : INT64_MAX, trace_->steps().first(), trace_->steps().back().step);
}

HeadlessDebugger::HeadlessDebugger(std::shared_ptr<Target> target, RunOptions options, std::vector<Segment> inputs,
                                   std::string fault, const Progress& progress)
    : host_(target->info().host),
      options_(std::move(options)),
      firstInputs_(std::move(inputs)),
      fault_(std::move(fault)) {
    DebugSession& live = live_.emplace(std::move(target), scratch_.path() / "session.gstrace", options_);
    const auto ending = live.target()->info().isProgram ? live.waitForFirstStep(progress) : std::nullopt;
    news_ = ending.value_or("It is paused before its first step.");
    read(live.path(), 0);
    step_ = std::ssize(trace_->steps()) - 1;
}

void HeadlessDebugger::read(const Path& path, int64_t branch) {
    const auto reader = [&](int64_t of) {
        auto made = std::make_shared<TraceReader>(path, of);
        if (live_) made->takeAsComplete();
        return made;
    };
    const bool isSameFile = trace_ && trace_->path() == path && !trace_->steps().empty();
    if (isSameFile && trace_->branch() == branch) {
        trace_->refresh();
    } else {
        trace_ = reader(branch);
    }
    if (!isSameFile) judge_.emplace(Ranks{reader(0)});
}

bool HeadlessDebugger::isProgramRunning() const {
    return live_ && live_->target()->info().isProgram && live_->target()->isAlive() && !live_->hasExited();
}

Verdict HeadlessDebugger::verdict(const Progress& progress) {
    trace_->refresh();
    judge_->refresh();
    Verdict found = judge_->verdict(progress);
    if (isProgramRunning()) markIncomplete(found, "the script has not run to its end");
    return found;
}

void HeadlessDebugger::goTo(std::optional<int64_t> branch, std::optional<int64_t> step) {
    if (!branch && !step) return;
    const auto before = trace_;
    read(trace_->path(), branch.value_or(trace_->branch()));
    const int64_t last = std::ssize(trace_->steps()) - 1;
    if (step && *step != -1 && !trace_->steps().numbers().contains(*step)) {
        trace_ = before;
        throw InputError(
            fmt::format("step {}", *step),
            last < 0 ? "no step has been taken yet" : fmt::format("there is no such step yet. The last is {}", last));
    }
    step_ = step.value_or(last);
    news_.clear();
}

const std::shared_ptr<Target>& HeadlessDebugger::target(const Progress& progress) {
    if (live_) return live_->target();
    requireRepeatable(*trace_);
    options_ = optionsAt(*trace_, trace_->steps().back().step);
    const std::string model = modelToResume(*host_, trace_->model(), nullptr);
    live_.emplace(startToResume(host_, trace_->path(), model, trace_->session().load, nullptr, progress),
                  scratch_.path() / "session.gstrace", options_, trace_->path(), progress);
    read(live_->path(), trace_->branch());
    return live_->target();
}

bool HeadlessDebugger::moveWithinTrace(Move& move, const Progress& progress) {
    const int64_t last = std::ssize(trace_->steps()) - 1;
    const int64_t end = move.count ? std::min(step_ + *move.count, last) : last;
    if (move.breakpoints.onFinding && step_ < last) {
        verdict(progress);
        for (const Finding& finding : verdictOfBranch().findings) {
            if (finding.step <= step_ || finding.step > end) continue;
            step_ = finding.step;
            news_ = fmt::format("Stopped at step {}: a rule fired.", step_);
            return true;
        }
    }
    if (move.count) *move.count -= end - step_;
    step_ = end;
    if (move.count == 0) return true;
    const bool isOver = live_ ? live_->hasExited() && trace_->branch() == 0 : !trace_->session().holdsSequence;
    if (isOver) news_ = live_ ? "The script has ended." : "This is the recording's last step.";
    return isOver;
}

void HeadlessDebugger::move(Move move, const Progress& progress) {
    if (move.count && *move.count < 1) throw InputError("count", "expected 1 or more steps");
    news_.clear();
    const bool changes = !move.edits.empty() || !move.inputs.empty();
    if (!changes && moveWithinTrace(move, progress)) return;
    const TargetInfo& info = target(progress)->info();
    if (trace_->steps().empty()) move.inputs.insert(move.inputs.begin(), firstInputs_.begin(), firstInputs_.end());
    if (trace_->steps().empty() && move.inputs.empty() && !info.isProgram) move.inputs = {samplePrompt(info)};
    if (move.count) move.breakpoints.step = step_ + *move.count;
    Advance request{.from = place(),
                    .inputs = std::move(move.inputs),
                    .options = options_,
                    .tampering = {fault_, std::move(move.edits)},
                    .once = false,
                    .breakpoints = move.breakpoints,
                    .mayRunAhead = true};
    request = withBranch(std::move(request), *trace_, changes && info.isProgram && trace_->branch() == 0);
    const auto catchUp = [&](Place reached) {
        read(live_->path(), reached.branch);
        step_ = std::min(reached.step, std::ssize(trace_->steps()) - 1);
    };
    Place reached = place();
    try {
        news_ = live_->advance(std::move(request), progress, [&](Place now) {
            reached = now;
            return true;
        });
    } catch (const std::exception&) {
        catchUp(reached);
        throw;
    }
    const auto& finding = live_->finding();
    catchUp({reached.branch, finding ? finding->step : live_->stop().step});
    if (move.count && step_ == move.breakpoints.step && !finding && live_->latest().end == Stepped::End::None)
        news_.clear();
}

}  // namespace genscope
