#include "core/session/prefix.h"

#include <algorithm>
#include <cmath>
#include <numeric>

#include <fmt/format.h>

#include "core/session/branching.h"
#include "core/session/tensors.h"
#include "core/trace/describe.h"

namespace genscope {
namespace {

constexpr int64_t kMostTokens = 40;

/// A program gives no inputs to genscope, so they are read from what its step fed.
void readInputsOfProgram(const StepRecord& step, const std::vector<PlacedSegment>& segments, int64_t own,
                         Prefix& prefix) {
    for (int64_t row = 0; row < step.rows; ++row) {
        for (int64_t index = 0; index < step.fed; ++index) {
            const FedEmbedding* fed =
                step.originAt(row, index) == Origin::Embedding ? step.findEmbedding(row, index) : nullptr;
            if (fed == nullptr && step.originAt(row, index) != Origin::Prompt) continue;
            if (fed != nullptr && !fed->segment) fed = nullptr;  // a token's own row
            const auto kind = fed != nullptr ? Segment::Kind::Embeddings : Segment::Kind::Ids;
            if (prefix.inputs.empty() || prefix.inputs.back().kind != kind || prefix.inputs.back().row != row)
                prefix.inputs.push_back(
                    {.kind = kind, .row = row, .source = fed != nullptr ? "the program's rows" : ""});
            Segment& last = prefix.inputs.back();
            if (fed == nullptr) {
                last.ids.push_back(step.idAt(row, index));
                continue;
            }
            const FloatArray& rows = segments.at(fed->segment.value_or(-1)).segment.embeddings;
            if (rows.shape.size() != 2 || !Range{0, rows.shape[0]}.contains(fed->segmentRow.value_or(-1)))
                throw std::out_of_range("an embedding row");
            std::copy_n(rows.values.begin() + (fed->segmentRow.value_or(0) * rows.shape[1]), rows.shape[1],
                        std::back_inserter(last.embeddings.values));
            last.embeddings.shape = {std::ssize(last.embeddings.values) / rows.shape[1], rows.shape[1]};
            if (row != prefix.row || fed->segment != own) continue;
            if (std::exchange(prefix.index, prefix.inputs.size() - 1) != prefix.inputs.size() - 1) prefix.slots.clear();
            prefix.slots.push_back(step.sequenceAt(row, index).past + index - step.sequenceAt(row, index).begin);
        }
    }
}

Advance branchAt(const TraceReader& trace, const Prefix& prefix, const RunOptions& options, std::string label) {
    Advance request = withBranch({.from = {trace.branch(), prefix.step - 1}, .options = options}, trace, true);
    request.inputs = prefix.inputs;
    request.label = std::move(label);
    return request;
}

std::vector<double> probabilitiesOf(const FloatArray& logits, int64_t row) {
    const auto own = std::span(logits.values).subspan(row * logits.shape.back(), logits.shape.back());
    const double most = std::ranges::max(own);
    std::vector<double> shares;
    double total = 0;
    for (const float logit : own) total += shares.emplace_back(std::exp(logit - most));
    for (double& share : shares) share /= total;
    return shares;
}

/// With their steps.
std::vector<TokenEffect> tokensAfter(const TraceReader& trace, const Prefix& prefix) {
    std::vector<TokenEffect> tokens;
    const Outlines& steps = trace.steps();
    for (int64_t number = prefix.step; number < std::ssize(steps) && std::ssize(tokens) < kMostTokens; ++number) {
        const StepOutline& step = steps[number];
        if (step.failed || step.listed() == 0 || prefix.row >= step.rows) break;
        if (!tokens.empty() && step.originAt(prefix.row, step.fed - 1) != Origin::Generated) break;
        const int64_t token = chosenAt(step, number + 1 < std::ssize(steps) ? &steps[number + 1] : nullptr, prefix.row);
        if (token != kNoToken) tokens.push_back({number, token});
    }
    return tokens;
}

/// [heads of values, the prefix's rows]: each one's length beside the median, up to 1.
FloatArray strengthsOf(Target& target, Place place, const StepItem& values, const Prefix& prefix) {
    constexpr int64_t kSlotsAfter = 256;
    const int64_t rows = std::ssize(prefix.slots);
    const int64_t heads = values.shape[1];
    const int64_t channels = values.shape[3];
    FloatArray strengths{{heads, rows}, std::vector<float>(heads * rows, 1)};
    const Range slots{std::max<int64_t>(prefix.slots.front() - values.origin[2], 0),
                      std::min(prefix.slots.back() + 1 + kSlotsAfter - values.origin[2], values.shape[2])};
    if (slots.size() <= 0) return strengths;
    const FloatArray read =
        target.read(place, values.path, {{{prefix.row, prefix.row + 1}}, {{0, heads}}, {slots}, {{0, channels}}}, {});
    for (int64_t head = 0; head < heads; ++head) {
        std::vector<float> lengths;
        for (int64_t slot = 0; slot < slots.size(); ++slot) {
            const auto vector = std::span(read.values).subspan(((head * slots.size()) + slot) * channels, channels);
            const float length = std::sqrt(std::inner_product(vector.begin(), vector.end(), vector.begin(), 0.0F));
            lengths.push_back(std::isnan(length) ? HUGE_VALF : length);
        }
        std::vector<float> sorted = lengths;
        std::ranges::sort(sorted);
        const float median = sorted[(sorted.size() - 1) / 2];
        for (int64_t row = 0; row < rows; ++row) {
            const int64_t slot = prefix.slots[row] - values.origin[2];
            if (slots.contains(slot))
                strengths.values[(head * rows) + row] = std::fmin(lengths[slot - slots.begin] / median, 1.0F);
        }
    }
    return strengths;
}

}  // namespace

std::optional<int64_t> lastFeedOfEmbeddings(const TraceReader& trace, int64_t step, int64_t row) {
    for (; step >= trace.steps().first(); --step) {
        const StepOutline& outline = trace.steps()[step];
        if (row < std::ssize(outline.origins) && !outline.failed &&
            outline.origins[row].find(static_cast<char>(Origin::Embedding)) != std::string::npos)
            return step;
    }
    return std::nullopt;
}

std::optional<Prefix> prefixFedAt(const TraceReader& trace, int64_t step, int64_t row) try {
    const auto last = trace.record(step);
    const auto fed = std::find_if(last->embeddings.rbegin(), last->embeddings.rend(),
                                  [&](const FedEmbedding& each) { return each.row == row && each.segment; });
    if (fed == last->embeddings.rend()) return std::nullopt;
    const int64_t own = *fed->segment;
    const std::vector<PlacedSegment> segments = trace.segments();
    Prefix prefix{row, segments.at(own).step};
    if (!trace.session().holdsSequence && segments[own].segment.source.empty()) {
        prefix.step = step;
        readInputsOfProgram(*last, segments, own, prefix);
        return prefix.slots.empty() ? std::nullopt : std::optional(prefix);
    }
    for (int64_t number = 0; number < std::ssize(segments); ++number) {
        if (number == own) prefix.index = prefix.inputs.size();
        if (segments[number].step == prefix.step) prefix.inputs.push_back(segments[number].segment);
    }
    if (prefix.segment().kind != Segment::Kind::Embeddings) return std::nullopt;
    // Its rows lie side by side, however many steps fed them.
    const int64_t first = last->past + fed->index - fed->segmentRow.value_or(0);
    for (int64_t at = 0; at < lengthOf(prefix.segment()); ++at) prefix.slots.push_back(first + at);
    return prefix;
} catch (const std::out_of_range&) {
    return std::nullopt;
}

HeadShares headsReading(Target& target, Place place, const Prefix& prefix, const Progress& progress) {
    const std::vector<StepItem> all = target.items(place, progress).items;
    std::vector<StepItem> items = all;
    std::erase_if(items, [&](const StepItem& item) {
        return item.label != "attention" || item.kind != "operation" || !item.layer || item.shape.size() != 4 ||
               prefix.row >= item.shape[0];
    });
    int64_t heads = 0;
    for (const StepItem& item : items) heads = std::max(heads, item.shape[1]);
    const int64_t rows = std::ssize(prefix.slots);
    HeadShares found{
        .shares = {{std::ssize(items), heads, rows}, std::vector<float>(items.size() * heads * rows, NAN)}};
    for (const StepItem& item : items) {
        const int64_t line = std::ssize(found.layers);
        report(progress, static_cast<double>(line), static_cast<double>(items.size()));
        found.layers.push_back(item.layer.value_or(0));
        const int64_t keys = item.shape[3];
        const TensorWindow last{
            {{prefix.row, prefix.row + 1}}, {{0, item.shape[1]}}, {{item.shape[2] - 1, item.shape[2]}}, {{0, keys}}};
        const FloatArray weights = target.read(place, item.path, last, {});
        const auto values = std::ranges::find_if(all, [&](const StepItem& each) {
            return each.parent == item.parent && each.label == "values" && each.shape.size() == 4 && each.shape[1] > 0;
        });
        const FloatArray strengths = values == all.end() ? FloatArray{{1, rows}, std::vector<float>(rows, 1)}
                                                         : strengthsOf(target, place, *values, prefix);
        for (int64_t at = 0; at < item.shape[1] * rows; ++at) {
            const int64_t group = at / rows * strengths.shape[0] / item.shape[1];
            // A sliding window may have passed it.
            const int64_t key = prefix.slots[at % rows] - item.origin[3];
            found.shares.values[(line * heads * rows) + at] =
                Range{0, keys}.contains(key)
                    ? weights.values.at((at / rows * keys) + key) * strengths.values[(group * rows) + (at % rows)]
                    : 0;
        }
    }
    return found;
}

std::vector<TokenEffect> effectOf(DebugSession& session, const TraceReader& trace, const Prefix& prefix,
                                  const RunOptions& options, const Progress& progress) {
    const std::string& name = prefix.segment().source;
    std::vector<TokenEffect> tokens = tokensAfter(trace, prefix);
    if (tokens.empty()) throw InputError(name, "no token has come after it yet. Press Run first");
    Advance request = branchAt(trace, prefix, options, "without " + name + ", with the same tokens");
    request.inputs.erase(request.inputs.begin() + static_cast<int64_t>(prefix.index));
    if (prefix.step == 0 && std::ranges::count(request.inputs, prefix.row, &Segment::row) == 0)
        throw InputError(name, "it was the only input, so there is no run without it");
    // Given no input at all, a Python would repeat the step as it was.
    if (request.inputs.empty() && !trace.session().holdsSequence) request.inputs.push_back({.row = prefix.row});
    request.options.maxNewTokens = std::ssize(tokens);
    request.options.prefillChunk.reset();
    request.options.maxLength.reset();

    std::vector<std::vector<double>> with;
    for (const TokenEffect& each : tokens) {
        report(progress, static_cast<double>(with.size()), 2.0 * static_cast<double>(tokens.size()));
        with.push_back(
            probabilitiesOf(OpenTensor(session.target(), {trace.branch(), each.step}, "logits").whole(), prefix.row));
    }
    for (size_t number = 0; number < tokens.size(); ++number) {
        report(progress, static_cast<double>(tokens.size() + number), 2.0 * static_cast<double>(tokens.size()));
        TokenEffect& each = tokens[number];
        request.tampering.edits.emplace_back(fmt::format("choose token={} row={}", each.token, prefix.row));
        session.advance(request, {}, [](Place) { return false; });
        if (session.latest().end == Stepped::End::Failed) throw InputError(name, "the run without it fails");
        const std::vector<double> without = probabilitiesOf(session.target()->logits(), prefix.row);
        each.with = with[number].at(each.token);
        each.without = without.at(each.token);
        each.likeliestWithout = std::ranges::max_element(without) - without.begin();
        for (size_t token = 0; token < without.size(); ++token)
            each.moved += std::abs(with[number].at(token) - without[token]) / 2;
        request.tampering.dropFinished();
        request = {.from = session.place(), .options = request.options, .tampering = request.tampering};
    }
    return tokens;
}

PrefixVariant scaled(const Prefix& prefix, double factor) {
    PrefixVariant variant{fmt::format("{} × {:g}", prefix.segment().source, factor), prefix.segment().embeddings};
    for (float& value : variant.rows.values) value *= static_cast<float>(factor);
    return variant;
}

PrefixVariant blended(const Prefix& prefix, const Segment& other, double share) {
    const Segment& own = prefix.segment();
    PrefixVariant variant{fmt::format("{:g}% {}", 100 * share, other.source),
                          share < 1 ? own.embeddings : other.embeddings};
    if (share <= 0 || share >= 1) return variant;
    const int64_t rows = std::max(lengthOf(own), lengthOf(other));
    const int64_t width = own.embeddings.shape[1];
    variant.rows = {{rows, width}};
    for (int64_t at = 0; at < rows * width; ++at) {
        const auto valueIn = [&](const Segment& each) {
            return each.embeddings.values.at((at / width * lengthOf(each) / rows * width) + (at % width));
        };
        variant.rows.values.push_back(std::lerp(valueIn(own), valueIn(other), static_cast<float>(share)));
    }
    return variant;
}

void runVariant(DebugSession& session, const TraceReader& trace, const Prefix& prefix, const RunOptions& options,
                PrefixVariant& variant, const Progress& progress) {
    Advance request = branchAt(trace, prefix, options, variant.label);
    request.inputs[prefix.index].embeddings = variant.rows;
    request.options.maxNewTokens = std::min(options.maxNewTokens, kMostTokens);
    request.once = false;
    session.advance(request, progress, [](Place) { return true; });
    variant.branch = session.place().branch;
    const TraceReader made(session.path(), variant.branch);
    for (const TokenEffect& each : tokensAfter(made, prefix)) variant.tokens.push_back(each.token);
}

}  // namespace genscope
