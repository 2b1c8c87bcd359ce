#include "core/engine/generate/loop.h"

#include <chrono>

#include <fmt/format.h>

#include "core/base/log.h"
#include "core/engine/device/ops.h"
#include "core/engine/generate/plan_inputs.h"
#include "core/engine/generate/sampler.h"
#include "core/engine/generate/segments.h"
#include "core/engine/generate/tensor_edits.h"
#include "core/io/options.h"

namespace genscope {
namespace {

std::span<const float> logitsOf(const StepResult& result, int64_t row) {
    const size_t vocabulary = result.logits.size() / result.record.rows;
    return std::span(result.logits).subspan(row * vocabulary, vocabulary);
}

std::vector<int64_t> tokensOf(const Sequence& sequence, int64_t row) {
    std::vector<int64_t> ids;
    for (const Item& item : sequence.row(row)) {
        if (item.origin == Origin::Prompt || item.origin == Origin::Generated) ids.push_back(item.id);
    }
    return ids;
}

void recordPredictions(StepResult& result, bool withTop) {
    StepRecord& record = result.record;
    for (int64_t row = 0; row < record.rows; ++row) {
        RowRecord& outcome = record.rowRecords.emplace_back();
        const Origin last = record.originAt(row, record.fed - 1);
        if (last == Origin::Padding || last == Origin::Filler) continue;
        outcome.choiceIndex = record.fed - 1;
        if (withTop) outcome.top = topOf(logitsOf(result, row));
    }
}

}  // namespace

Loop::Loop(std::shared_ptr<const LoadedModel> model, const RunOptions& options)
    : model_(std::move(model)), options_(options), cache_(cacheKindNamed(options.cache)) {
    requireValid(options);
}

void Loop::setOptions(const RunOptions& options) {
    requireValid(options);
    const std::string cache = options_.cache;
    options_ = options;
    options_.cache = cache;
}

void Loop::append(std::vector<Segment> segments) {
    Sequence& sequence = state_.sequence;
    prepareSegments(segments, *model_, sequence);
    for (const Segment& segment : segments) {
        state_.rows.resize(std::max(std::ssize(state_.rows), segment.row + 1));
        state_.rows[segment.row] = {};
        if (segment.row < sequence.rows() && sequence.dropFiller(segment.row)) state_.cachedPadding.clear();
        sequence.append(segment);
        markRestart();
    }
}

void Loop::resume() {
    for (int64_t row = 0; row < state_.sequence.rows(); ++row) {
        const auto items = state_.sequence.row(row);
        if (items.empty() || items.back().origin != Origin::Filler) state_.rows[row] = {};
    }
    markRestart();
}

bool Loop::finished() const {
    return !state_.rows.empty() && std::ranges::all_of(state_.rows, &State::Row::stopped);
}

void Loop::restore(State state, const Cache::Snapshot* snapshot) {
    state_ = std::move(state);
    if (snapshot != nullptr) {
        cache_.restore(*snapshot);
    } else {
        cache_ = Cache(cache_.kind());
        state_.taken = 0;
    }
}

void Loop::prepareCache() {
    if (finished()) resume();
    // Input for one row of a batch shifts the others' padding. A recurrent state cannot skip a gap, so all is fed anew.
    const std::vector<int64_t> padding = state_.sequence.padding();
    if (state_.taken > 0 && (cache_.kind() == CacheKind::None || padding != state_.cachedPadding)) {
        cache_ = Cache(cache_.kind());
        state_.taken = 0;
        ++state_.cacheNumber;
    }
    state_.cachedPadding = padding;

    int64_t toCome = 1;
    for (const auto& row : state_.rows)
        toCome = std::max(toCome, row.stopped ? 0 : options_.maxNewTokens - row.produced);
    constexpr int64_t kMaxDefault = int64_t{1} << 30;
    const int64_t waiting = state_.sequence.length() - state_.taken;
    cache_.expect(cache_.length() + waiting);
    // The last token is never fed.
    cache_.reserve(options_.maxCacheLen.value_or(cache_.length() + waiting + std::min(toCome, kMaxDefault) - 1));
}

bool Loop::forwardSliced(const PendingStep& pending, Attempt& attempt, const Hooks& hooks) try {
    attempt.logits = forwardInSlices(pending, sliceLength_, workspace_, attempt.record, hooks.probe, hooks.progress);
    return true;
} catch (const Cancelled&) {
    throw;
} catch (const std::exception&) {
    // It will fail again as one pass, and so leave the record of a whole step.
    cache_.rollBack();
    return false;
}

void Loop::forward(const StepPlan& plan, Attempt& attempt, const Hooks& hooks) {
    StepRecord& record = attempt.record;
    TensorEdits edits(plan, *model_);
    PassObserver probe = hooks.probe;
    if (!plan.tensorEdits.empty()) {
        probe.tap = [&](const Shown& shown) {
            const bool hasChanged = edits.apply(shown);
            if (hooks.probe.tap) hooks.probe.tap(shown);
            return hasChanged;
        };
    }
    Pass pass(cache_, workspace_, record, std::move(probe));
    try {
        const Workspace::Scope scope(workspace_);
        const PlannedInputs planned = makeInputs(plan, state_.sequence, *model_, pass);
        model_->decoder->forward(planned.inputs, pass, &attempt.logits, hooks.progress);
        if (plan.advancesCallersPositions) {
            for (int64_t& position : attempt.callersPositions.values) ++position;
            ops::write(attempt.callersPositions.values, planned.callersPositions);
        }
        pass.finish();
    } catch (const Cancelled&) {
        throw;
    } catch (const std::exception& error) {
        record.failed = true;
        record.error =
            StepError{dynamic_cast<const std::bad_alloc*>(&error) != nullptr ? "out of memory" : error.what()};
        if (Range{0, std::ssize(model_->info.layers)}.contains(pass.layer())) record.error->layer = pass.layer();
        // It keeps the records of the layers that it got through.
        pass.readback().deliver();
        attempt.logits.clear();
    }
    if (!record.failed) edits.requireAllMade();
}

Loop::Attempt Loop::attempt(int64_t end, const Tampering& tampering, const Hooks& hooks) try {
    const auto started = std::chrono::steady_clock::now();
    Attempt made;
    StepRecord& record = made.record;
    record.step = state_.steps;
    if (cache_.kind() != CacheKind::None) record.cache = state_.cacheNumber;
    tampering.noteIn(record);
    record.restarted = state_.restarted && cache_.length() > 0;
    record.reach = end;

    StepPlan plan;
    PendingStep pending{
        plan, cache_, state_.sequence, *model_, {state_.taken, end}, record.restarted, state_.lastPositions};
    plan = planStep(state_.sequence, model_->info, pending.layout(), pending.stretch);
    if (!tampering.fault.empty()) applyFault(faultNamed(tampering.fault), pending);
    for (const Edit& edit : tampering.edits) applyEdit(edit, pending);
    made.forcedTokens = plan.forcedTokens;
    made.ignoresEos = plan.ignoresEos;
    made.ignoresTemperature = plan.ignoresTemperature;
    made.callersPositions = plan.positions;

    recordPlan(plan, state_.sequence, record);
    // A tampered step need not be causal, and so cannot be cut. A tap must see each tensor whole.
    const bool isPlain = tampering.fault.empty() && tampering.edits.empty() && !hooks.probe.tap;
    const bool slices = plan.fed > sliceLength_ && record.cache && isPlain;
    if (!slices || !forwardSliced(pending, made, hooks)) forward(plan, made, hooks);
    if (plan.fed > 1) workspace_.release();
    if (!record.failed) recordPredictions(made, hooks.probe.takesSummaries);
    record.seconds = std::chrono::duration<double>(std::chrono::steady_clock::now() - started).count();
    return made;
} catch (...) {
    cache_.rollBack();
    throw;
}

void Loop::choose(Attempt& attempt, int64_t row, Sampling sampling) const {
    if (attempt.ignoresTemperature && !isGreedy(sampling)) {
        sampling.temperature.reset();
        sampling.topP = sampling.topP.value_or(1);
    }
    const int64_t ordinal =
        isGreedy(sampling) ? 0 : std::ranges::count(state_.sequence.row(row), Origin::Generated, &Item::origin);
    const bool isProcessed = sampling.repetitionPenalty.value_or(1) != 1 || sampling.limits != TokenLimits();
    std::vector<float> scores;
    if (isProcessed) {
        const std::vector<int64_t> tokens = tokensOf(state_.sequence, row);
        const auto items = state_.sequence.row(row);
        const auto input = std::find_if(items.rbegin(), items.rend(),
                                        [](const Item& item) { return item.origin != Origin::Generated; });
        scores = penalizeRepeats(logitsOf(attempt, row), tokens, sampling.repetitionPenalty.value_or(1));
        ruleOut(scores, sampling.limits, {tokens, state_.sequence.length(), input - items.rbegin()},
                model_->info.eosIds);
    }
    Choice choice = chooseToken(isProcessed ? scores : logitsOf(attempt, row), sampling, row, ordinal);
    // This shows why a greedy choice is not the model's likeliest token.
    if (isProcessed && isGreedy(sampling)) choice.processed = topOf(scores);
    if (isProcessed || !isGreedy(sampling)) attempt.record.sampling = sampling;
    attempt.record.chosen[row] = attempt.forcedTokens.contains(row) ? attempt.forcedTokens[row] : choice.token;
    attempt.record.rowRecords[row].processed = std::move(choice.processed);
}

StepResult Loop::conclude(Attempt attempt, const Hooks& hooks) {
    StepRecord& record = attempt.record;
    try {
        if (hooks.keep) hooks.keep(record);
    } catch (...) {
        cache_.rollBack();
        throw;
    }
    ++state_.steps;
    log::debug(
        fmt::format("step {}: past {}, fed {}, {:.1f} ms", record.step, record.past, record.fed, 1e3 * record.seconds));
    if (record.failed) {
        cache_.rollBack();
        return {std::move(record), std::move(attempt.logits)};
    }
    cache_.commit(record.fed);
    state_.taken = record.reach.value();
    state_.restarted = false;
    state_.lastPositions = std::move(attempt.callersPositions);
    const bool reachedEnd = state_.taken == state_.sequence.length();
    for (int64_t row = 0; row < record.rows && reachedEnd; ++row) {
        const bool chose = record.chosen[row] != kNoToken;
        state_.sequence.append(row, chose ? Item{Origin::Generated, record.chosen[row]} : Item{Origin::Filler});
        state_.rows[row] = {state_.rows[row].produced + 1, !chose || !record.rowRecords[row].stop.empty()};
    }
    return {std::move(record), std::move(attempt.logits)};
}

StepResult Loop::step(const Tampering& tampering, const Hooks& hooks) {
    const Sequence& sequence = state_.sequence;
    for (int64_t row = 0; row < std::max<int64_t>(sequence.rows(), 1); ++row) {
        if (row < sequence.rows() && !sequence.row(row).empty()) continue;
        throw InputError(fmt::format("row {}", row), "there is nothing to feed; give it text, token ids or embeddings");
    }
    prepareCache();
    int64_t end = sequence.length();
    if (options_.prefillChunk && cache_.kind() != CacheKind::None) {
        end = state_.taken + std::min(end - state_.taken, *options_.prefillChunk);
    }
    Attempt made = attempt(end, tampering, hooks);
    StepRecord& record = made.record;
    for (int64_t row = 0; row < record.rows && end == sequence.length() && !record.failed; ++row) {
        if (state_.rows[row].stopped) continue;
        choose(made, row, options_.sampling);
        std::string& stop = record.rowRecords[row].stop;
        if (state_.rows[row].produced + 1 >= options_.maxNewTokens || end + 1 >= options_.maxLength.value_or(INT64_MAX))
            stop = "length";
        if (!options_.ignoreEos && !made.ignoresEos && std::ranges::count(model_->info.eosIds, record.chosen[row]) > 0)
            stop = "eos";
    }
    return conclude(std::move(made), hooks);
}

StepResult Loop::repeat(const StepRecord& recorded, const Path& source, Repeat how, const Hooks& hooks) {
    if (recorded.failed && how == Repeat::Faithfully) return conclude({{recorded}}, hooks);
    prepareCache();
    const int64_t end = recorded.reach.value_or(0);
    const Range tokens{kNoToken, model_->info.vocabulary};
    if (recorded.rows != state_.sequence.rows() || end <= state_.taken || end > state_.sequence.length() ||
        !std::ranges::all_of(recorded.chosen, [&](int64_t token) { return tokens.contains(token); }) ||
        (!recorded.failed && recorded.rowRecords.empty())) {
        throw InputError(source, fmt::format("step {} does not follow from its inputs", recorded.step));
    }
    if (recorded.sampling) requireValid({.sampling = *recorded.sampling});
    state_.restarted = recorded.restarted;
    Attempt made = attempt(end, Tampering::of(recorded), hooks);
    StepRecord& record = made.record;
    for (int64_t row = 0; row < record.rows && !record.failed; ++row) {
        if (recorded.chosen[row] == kNoToken || recorded.failed) continue;
        record.sampling = recorded.sampling;
        record.chosen[row] = recorded.chosen[row];
        record.rowRecords[row].processed = recorded.rowRecords[row].processed;
        record.rowRecords[row].stop = recorded.rowRecords[row].stop;
        if (how == Repeat::Afresh) choose(made, row, recorded.sampling.value_or(Sampling()));
    }
    return conclude(std::move(made), hooks);
}

}  // namespace genscope
