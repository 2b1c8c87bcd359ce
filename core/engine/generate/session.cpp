#include "core/engine/generate/session.h"

#include <fmt/format.h>

#include "core/engine/generate/requests.h"
#include "core/trace/copy.h"

namespace genscope {
namespace {

TokenPieces piecesOf(std::initializer_list<std::span<const int64_t>> lists, const LoadedModel& model) {
    TokenPieces pieces;
    for (const auto& ids : lists) {
        for (const int64_t id : ids) {
            if (auto piece = model.tokenizer ? model.tokenizer->piece(id) : std::nullopt)
                pieces[id] = std::move(*piece);
        }
    }
    return pieces;
}

StateDigests statesAfter(const StepRecord& step) {
    StateDigests digests;
    for (const LayerRecord& layer : step.layers) {
        for (const ShardRecord& shard : layer.shards) {
            if (shard.state && !step.failed) digests.push_back(shard.state->after);
        }
    }
    return digests;
}

void noteRebuiltStates(const StateDigests& rebuilt, StepRecord& step) {
    auto digests = rebuilt.begin();
    for (LayerRecord& layer : step.layers) {
        for (ShardRecord& shard : layer.shards) {
            if (shard.state && digests != rebuilt.end()) shard.state->rebuilt = *digests++;
        }
    }
}

}  // namespace

Session::Session(std::shared_ptr<const LoadedModel> model, const RunOptions& options, std::optional<Path> trace,
                 int64_t checkpointBytes)
    : loop_(std::move(model), options), checkpoints_(checkpointBytes), tracePath_(std::move(trace)) {}

void Session::openTrace() {
    if (!tracePath_ || writer_) return;
    SessionInfo info{.writer = "genscope",
                     .versions = {{"genscope", GENSCOPE_VERSION}, {"torch", libTorchVersion()}},
                     .load = model().options,
                     .run = loop_.options(),
                     .holdsSequence = true};
    info.verifies = verifies_;
    writer_ = std::make_unique<TraceWriter>(*tracePath_, info, model().info);
}

void Session::adopt(const Path& source, const Progress& progress) {
    openTrace();
    lengths_ = copySteps(source, *writer_, progress);
}

void Session::write(StepRecord& record, const std::string& label) {
    model().requireUnchangedWeights();
    const Sequence& sequence = loop_.state().sequence;
    lastSegments_.clear();
    for (int64_t index = segmentsWritten_; index < sequence.segmentCount(); ++index) {
        lastSegments_.push_back(sequence.segment(index));
    }
    lastRequests_ = newRequests(loop_, record, segmentsWritten_);
    openTrace();
    noteRebuiltStates(rebuiltHere_, record);
    if (writer_ && (record.step < lengths_.at(branch_) || !label.empty())) {
        const Branch fork{lengths_.rbegin()->first + 1, branch_, record.step, label};
        writer_->addBranch(fork);
        lengths_[branch_ = fork.id] = record.step;
    }
    record.branch = branch_;
    if (writer_) {
        std::vector<int64_t> likely;
        for (const RowRecord& row : record.rowRecords)
            likely.insert(likely.end(), row.top.ids.begin(), row.top.ids.end());
        writer_->write(record, lastSegments_, piecesOf({record.ids.values, record.chosen, likely}, model()),
                       lastRequests_);
    }
    lengths_[branch_] = record.step + 1;
    if (!record.failed) rebuiltHere_.clear();
    segmentsWritten_ = sequence.segmentCount();
}

StepResult Session::step(const Tampering& tampering, const Progress& progress, const std::string& label,
                         const PassObserver& probe) {
    if (loop_.state().steps < lengths_.at(branch_)) loop_.markRestart();
    isMidStep_ = true;
    const auto began = ReferenceBudget::Clock::now();
    StepResult result = loop_.step(tampering, {progress, [&](StepRecord& record) { write(record, label); }, probe});
    isMidStep_ = false;
    checkpoints_.noteStep(loop_, result.record);
    if (budget_) budget_->earn(ReferenceBudget::Clock::now() - began);
    ++unverified_;
    return result;
}

bool Session::isReferenceDue() const {
    return budget_ && unverified_ > 0 && (loop_.finished() || 2 * unverified_ >= loop_.state().steps);
}

std::vector<ReferenceGap> Session::verify(const Progress& progress) {
    if (!budget_ || !writer_) return {};
    const TraceReader& written = trace();
    std::vector<ReferenceGap> gaps = written.attachments<ReferenceGap>();
    const int64_t first = gaps.empty() ? 0 : gaps.back().step + 1;
    unverified_ = 0;
    if (first < std::ssize(written.steps())) {
        const std::vector<ReferenceGap> fresh = budget_->measure(written, loop_.sharedModel(), first, progress);
        reader_->disconnect();
        writer_->together([&] {
            for (const ReferenceGap& gap : fresh) writer_->attach(written.steps()[gap.step], gap);
        });
        gaps.insert(gaps.end(), fresh.begin(), fresh.end());
    }
    reader_->disconnect();
    return gaps;
}

StepResult Session::repeat(const StepRecord& recorded, const Path& source, Loop::Repeat how) {
    return loop_.repeat(recorded, source, how, {.keep = [&](StepRecord& record) { write(record, ""); }});
}

const TraceReader& Session::reader(int64_t branch) {
    openTrace();
    if (!reader_ || reader_->branch() != branch) reader_ = std::make_unique<TraceReader>(tracePath_.value(), branch);
    reader_->takeAsComplete();
    reader_->refresh();
    return *reader_;
}

void Session::replay(int64_t step, Loop::Hooks hooks) {
    const auto recorded = reader_->record(step);
    const StateDigests traced = statesAfter(*recorded);
    hooks.probe.takesSummaries = !traced.empty();
    loop_.append(segmentsBefore(*reader_, step));
    segmentsWritten_ = loop_.state().sequence.segmentCount();
    const bool isProbed = hooks.probe.layerOutput != nullptr || hooks.probe.tap != nullptr;
    const auto how = recorded->failed && isProbed ? Loop::Repeat::Afresh : Loop::Repeat::Faithfully;
    const StepRecord repeated = loop_.repeat(*recorded, reader_->path(), how, hooks).record;
    model().requireUnchangedWeights();
    if (repeated.failed != recorded->failed) {
        throw InputError(fmt::format("step {}", step), repeated.error
                                                           ? "it fails when it is run again: " + repeated.error->message
                                                           : "it no longer fails when it is run again");
    }
    if (StateDigests left = statesAfter(repeated); !traced.empty() && left != traced)
        rebuilt_[{recorded->branch, step}] = std::move(left);
    checkpoints_.noteStep(loop_, *recorded);
}

void Session::arriveAt(int64_t step) {
    isMidStep_ = false;
    reader_->disconnect();
    const auto steps = reader_->steps().upTo(step + 1);
    const auto last = std::find_if(steps.rbegin(), steps.rend(), [](const StepOutline& each) { return !each.failed; });
    const auto found = last == steps.rend() ? rebuilt_.end() : rebuilt_.find({last->branch, last->step});
    rebuiltHere_ = found == rebuilt_.end() ? StateDigests() : found->second;
}

void Session::goTo(Place target, const Progress& progress) {
    const bool isSettled = !isMidStep_ && segmentsWritten_ == loop_.state().sequence.segmentCount();
    if (isSettled && target == place()) return;
    const Place from = place();
    const int64_t lastRun = from.step < 0 ? -1 : reader(from.branch).steps().at(from.step).branch;
    const TraceReader& trace = reader(target.branch);
    if (!Range{-1, std::ssize(trace.steps())}.contains(target.step)) {
        throw InputError(trace.path(), fmt::format("there is no step {}", target.step));
    }
    const auto steps = trace.steps().upTo(target.step + 1);
    const bool isOnTheWay =
        isSettled && from.step <= target.step && (from.step < 0 || steps[from.step].branch == lastRun);
    isMidStep_ = true;
    if (!isOnTheWay) checkpoints_.rewind(loop_, steps);
    branch_ = target.branch;
    segmentsWritten_ = loop_.state().sequence.segmentCount();
    const int64_t first = loop_.state().steps;
    for (int64_t step = first; step <= target.step; ++step) {
        replay(step, {[&](double share) {
                   report(progress, static_cast<double>(step - first) + share,
                          static_cast<double>(target.step + 1 - first));
               }});
    }
    arriveAt(target.step);
}

void Session::revisit(Place target, const PassObserver& probe, const Progress& progress) {
    goTo({target.branch, target.step - 1}, progress);
    reader(target.branch);
    isMidStep_ = true;
    replay(target.step, {.progress = progress, .probe = probe});
    arriveAt(target.step);
}

void Session::attach(Place target, const Attached& row, std::span<const int64_t> tokens) {
    const auto step = reader(target.branch).record(target.step);
    reader_->disconnect();
    writer_->addTokens(0, piecesOf({tokens}, model()));
    writer_->attach(*step, row);
}

}  // namespace genscope
