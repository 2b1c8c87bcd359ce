#include "core/generate/session.h"

#include <chrono>

#include <fmt/format.h>

#include "core/base/log.h"
#include "core/generate/plan_inputs.h"
#include "core/generate/sampler.h"
#include "core/generate/segments.h"

namespace genscope {
namespace {

void check(const RunOptions& options) {
    const Sampling& sampling = options.sampling;
    const auto require = [](bool holds, const char* option, const char* expected) {
        if (!holds) throw InputError(option, fmt::format("expected {}", expected));
    };
    require(options.maxNewTokens >= 1, "--max-new-tokens", "1 or more");
    require(options.prefillChunk.value_or(1) >= 1, "--prefill-chunk", "1 or more");
    require(Range{1, int64_t{1} << 31}.contains(options.maxCacheLength.value_or(1)), "--max-cache-len",
            "1 to 2147483647");
    require(sampling.temperature.value_or(1) >= 0 && sampling.temperature != HUGE_VAL, "--temperature", "0 or more");
    require(sampling.topK.value_or(0) >= 0, "--top-k", "0 (no limit) or more");
    require(sampling.topP.value_or(1) >= 0 && sampling.topP.value_or(1) <= 1, "--top-p", "a number from 0 to 1");
}

TokenPieces piecesMentionedIn(const StepRecord& record, const Tokenizer& tokenizer) {
    TokenPieces pieces;
    const auto add = [&](std::span<const int64_t> ids) {
        for (const int64_t id : ids) {
            if (auto piece = tokenizer.piece(id)) pieces[id] = std::move(*piece);
        }
    };
    add(record.ids.values);
    add(record.chosen);
    for (const RowRecord& row : record.rowRecords) add(row.top.ids);
    return pieces;
}

}  // namespace

Session::Session(std::shared_ptr<const LoadedModel> model, const RunOptions& options, std::optional<Path> trace)
    : model_(std::move(model)), options_(options), tracePath_(std::move(trace)), cache_(cacheKindNamed(options.cache)) {
    check(options);
}

void Session::openTrace() {
    if (!tracePath_ || writer_) return;
    const SessionInfo info{
        "genscope", {{"genscope", GENSCOPE_VERSION}, {"torch", libTorchVersion()}}, model_->options, options_};
    writer_ = std::make_unique<TraceWriter>(*tracePath_, info, model_->info);
}

void Session::setOptions(const RunOptions& options) {
    check(options);
    const std::string cache = options_.cache;
    options_ = options;
    options_.cache = cache;
}

void Session::append(std::vector<Segment> segments) {
    prepareSegments(segments, *model_, sequence_);
    for (const Segment& segment : segments) {
        rows_.resize(std::max(std::ssize(rows_), segment.row + 1));
        rows_[segment.row] = {};
        if (segment.row < sequence_.rows() && sequence_.dropFiller(segment.row)) cachedPadding_.clear();
        sequence_.append(segment);
    }
}

void Session::resume() {
    for (int64_t row = 0; row < sequence_.rows(); ++row) {
        const auto items = sequence_.row(row);
        if (items.empty() || items.back().origin != Origin::Filler) rows_[row] = {};
    }
}

bool Session::finished() const {
    return !rows_.empty() && std::ranges::all_of(rows_, &Row::stopped);
}

void Session::prepareCache() {
    // Input for one row of a batch shifts the others' padding. A recurrent state cannot skip a gap, so all is fed anew.
    const std::vector<int64_t> padding = sequence_.padding();
    if (cache_.length() > 0 && (cache_.kind() == CacheKind::None || padding != cachedPadding_)) {
        cache_ = Cache(cache_.kind());
        ++cacheNumber_;
    }
    cachedPadding_ = padding;

    int64_t toCome = 1;
    for (const Row& row : rows_) toCome = std::max(toCome, row.stopped ? 0 : options_.maxNewTokens - row.produced);
    // The last token is never fed.
    constexpr int64_t kMaxDefault = int64_t{1} << 30;
    cache_.reserve(options_.maxCacheLength.value_or(sequence_.length() + std::min(toCome, kMaxDefault) - 1));
}

StepResult Session::forward(int64_t end, const Progress& progress) {
    const auto started = std::chrono::steady_clock::now();
    const StepPlan plan = planStep(sequence_, model_->info, {cache_.kind(), cache_.length(), cache_.capacity()}, end);
    StepResult result;
    StepRecord& record = result.record;
    record.step = stepCount_;
    if (cache_.kind() != CacheKind::None) record.cache = cacheNumber_;
    recordPlan(plan, sequence_, record);

    Pass pass(cache_, workspace_, record);
    try {
        const Workspace::Scope scope(workspace_);
        result.logits = model_->decoder->forward(makeInputs(plan, sequence_, *model_, pass), pass, progress);
        pass.finish();
    } catch (const Cancelled&) {
        cache_.rollBack();
        throw;
    } catch (const std::exception& error) {
        record.failed = true;
        record.error = StepError{error.what()};
        if (Range{0, std::ssize(model_->info.layers)}.contains(pass.layer())) record.error->layer = pass.layer();
    }
    if (plan.fed > 1) workspace_.release();

    const int64_t vocabulary = model_->info.vocabulary;
    for (int64_t row = 0; row < plan.rows && !record.failed; ++row) {
        RowRecord& outcome = record.rowRecords.emplace_back();
        const Origin last = record.originAt(row, plan.fed - 1);
        if (last == Origin::Padding || last == Origin::Filler) continue;
        outcome.choiceIndex = plan.fed - 1;
        outcome.top = topOf(std::span(result.logits).subspan(row * vocabulary, vocabulary));
    }
    record.seconds = std::chrono::duration<double>(std::chrono::steady_clock::now() - started).count();
    return result;
}

void Session::choose(StepResult& result) const {
    StepRecord& record = result.record;
    const int64_t vocabulary = model_->info.vocabulary;
    if (!options_.sampling.isGreedy()) record.sampling = options_.sampling;
    for (int64_t row = 0; row < record.rows; ++row) {
        if (rows_[row].stopped) continue;
        const int64_t ordinal = std::ranges::count(sequence_.row(row), Origin::Generated, &Item::origin);
        Choice choice = chooseToken(std::span(result.logits).subspan(row * vocabulary, vocabulary), options_.sampling,
                                    row, ordinal);
        RowRecord& outcome = record.rowRecords[row];
        record.chosen[row] = choice.token;
        outcome.processed = std::move(choice.processed);
        if (rows_[row].produced + 1 >= options_.maxNewTokens) outcome.stop = "length";
        if (!options_.ignoreEos && std::ranges::count(model_->info.eosIds, choice.token) > 0) outcome.stop = "eos";
    }
}

void Session::write(const StepRecord& record) {
    openTrace();
    if (!writer_) return;
    const auto& segments = sequence_.segments();
    writer_->write(record, std::span(segments).subspan(segmentsWritten_),
                   model_->tokenizer ? piecesMentionedIn(record, *model_->tokenizer) : TokenPieces());
    segmentsWritten_ = segments.size();
}

void Session::conclude(const StepRecord& record, bool reachedEnd) {
    try {
        write(record);
    } catch (...) {
        cache_.rollBack();
        throw;
    }
    ++stepCount_;
    log::debug(
        fmt::format("step {}: past {}, fed {}, {:.1f} ms", record.step, record.past, record.fed, 1e3 * record.seconds));
    if (record.failed) {
        cache_.rollBack();
        return;
    }
    cache_.commit(record.fed);
    for (int64_t row = 0; row < record.rows && reachedEnd; ++row) {
        const bool chose = record.chosen[row] != kNoToken;
        sequence_.append(row, chose ? Item{Origin::Generated, record.chosen[row]} : Item{Origin::Filler});
        rows_[row] = {rows_[row].produced + 1, !chose || !record.rowRecords[row].stop.empty()};
    }
}

StepResult Session::step(const Progress& progress) {
    for (int64_t row = 0; row < std::max<int64_t>(sequence_.rows(), 1); ++row) {
        if (row < sequence_.rows() && !sequence_.row(row).empty()) continue;
        throw InputError(fmt::format("row {}", row), "there is nothing to feed; give it text, token ids or embeddings");
    }
    if (finished()) resume();
    prepareCache();
    int64_t end = sequence_.length();
    if (options_.prefillChunk && cache_.kind() != CacheKind::None) {
        end = cache_.length() + std::min(end - cache_.length(), *options_.prefillChunk);
    }
    const bool reachesEnd = end == sequence_.length();
    StepResult result = forward(end, progress);
    if (reachesEnd && !result.record.failed) choose(result);
    conclude(result.record, reachesEnd);
    return result;
}

StepResult Session::repeat(const StepRecord& recorded, const Path& source) {
    StepResult result{recorded};
    result.record.branch = 0;
    const int64_t end = recorded.past + recorded.fed;
    if (!recorded.failed) {
        prepareCache();
        if (recorded.rows != sequence_.rows() || end <= cache_.length() || end > sequence_.length()) {
            throw InputError(source, fmt::format("step {} does not follow from its inputs", recorded.step));
        }
        result = forward(end, {});
    }
    StepRecord& record = result.record;
    for (int64_t row = 0; row < record.rows && !record.failed; ++row) {
        record.sampling = recorded.sampling;
        record.chosen[row] = recorded.chosen[row];
        record.rowRecords[row].processed = recorded.rowRecords.at(row).processed;
        record.rowRecords[row].stop = recorded.rowRecords.at(row).stop;
    }
    conclude(record, end == sequence_.length());
    return result;
}

}  // namespace genscope
