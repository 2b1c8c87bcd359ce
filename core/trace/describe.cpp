#include "core/trace/describe.h"

#include <algorithm>

#include <fmt/format.h>

#include "core/base/error.h"
#include "core/base/strings.h"

namespace genscope {

std::optional<std::string> textOf(std::span<const int64_t> ids, const PieceOf& pieceOf) {
    std::string bytes;
    bool known = ids.empty();
    for (const int64_t id : ids) {
        const auto piece = pieceOf(id);
        known = known || piece;
        bytes += piece.value_or("");
    }
    return known ? std::optional(toUtf8Lossy(bytes)) : std::nullopt;
}

int64_t chosenAt(const StepOutline& step, const StepOutline* next, int64_t row) {
    const bool isShownNext = step.chosen[row] == kNoToken && next != nullptr && next->model == step.model &&
                             next->listed() > 0 && row < next->rows &&
                             next->originAt(row, next->fed - 1) == Origin::Generated;
    return isShownNext ? next->idAt(row, next->fed - 1) : step.chosen[row];
}

std::vector<std::vector<int64_t>> chosenByRow(std::span<const StepOutline> steps) {
    std::vector<std::vector<int64_t>> rows;
    for (const StepOutline& step : steps) {
        rows.resize(std::max(rows.size(), step.chosen.size()));
        const StepOutline* next = &step == &steps.back() ? nullptr : std::next(&step);
        for (int64_t row = 0; row < std::ssize(step.chosen); ++row) {
            if (const int64_t token = chosenAt(step, next, row); token != kNoToken) rows[row].push_back(token);
        }
    }
    return rows;
}

const char* nameOf(Origin origin) {
    switch (origin) {
        case Origin::Prompt: return "prompt";
        case Origin::Embedding: return "embedding";
        case Origin::Generated: return "generated";
        case Origin::Padding: return "padding";
        case Origin::Filler: return "filler";
        default: return "unknown";
    }
}

std::string describeFed(const StepOutline& step) {
    if (step.origins.empty()) return countOf(step.fed, "position");
    std::vector<std::pair<char, int64_t>> counts;  // in the order met
    for (const std::string& row : step.origins) {
        for (const char letter : row) {
            auto count = std::ranges::find(counts, letter, &std::pair<char, int64_t>::first);
            if (count == counts.end()) count = counts.insert(count, {letter, 0});
            ++count->second;
        }
    }
    std::vector<std::string> parts;
    for (const auto& [letter, count] : counts) {
        const auto origin = static_cast<Origin>(letter);
        parts.push_back(
            countOf(count, fmt::format("{} {}", nameOf(origin), origin == Origin::Embedding ? "row" : "token")));
    }
    return parts.empty() ? "nothing" : fmt::format("{}", fmt::join(parts, ", "));
}

std::string describePositions(const StepOutline& step, int64_t row) {
    if (step.positions.shape.empty()) return "none";
    std::vector<int64_t> positions;
    for (int64_t index = 0; index < step.fed; ++index) {
        if (const auto position = step.positionAt(row, index)) positions.push_back(*position);
    }
    const bool fit = step.positions.shape.back() == step.fed && std::ssize(positions) == step.fed;
    return fit ? formatRuns(toRuns(positions)) : "shape " + formatShape(step.positions.shape);
}

std::string describeSegment(const Segment& segment) {
    if (segment.kind == Segment::Kind::Text) return fmt::format("\"{}\"", segment.text);
    if (segment.kind == Segment::Kind::Ids) return fmt::format("ids {}", fmt::join(segment.ids, ","));
    return countOf(lengthOf(segment), "embedding row") + (segment.source.empty() ? "" : " from " + segment.source);
}

std::string describeBranch(const Branch& branch) {
    const std::string fork = branch.parent ? fmt::format(", from step {}", branch.firstStep) : "";
    return fmt::format("branch {}{}: {}", branch.id, fork, branch.label);
}

std::string describeOwner(const StepRecord& step, const SequenceRecord& sequence) {
    if (step.pool && sequence.request) return fmt::format(" of request {}", *sequence.request);
    if (std::ssize(step.sequences) > step.rows) return fmt::format(" of sequence {}", sequence.id);
    return step.rows > 1 ? fmt::format(" of row {}", sequence.row) : "";
}

SourceLine sourceLineOf(const std::string& source) {
    constexpr int64_t kMostLines = 1'000'000'000;
    // A file's name may hold a colon too.
    for (size_t colon = source.find(':', 1); colon != std::string::npos; colon = source.find(':', colon + 1)) {
        const size_t end = std::min(source.find(':', colon + 1), source.size());
        const auto number = parseInteger(source.substr(colon + 1, end - colon - 1));
        if (number && Range{1, kMostLines}.contains(*number))
            return {source.substr(0, colon), *number, source.substr(std::min(end + 2, source.size()))};
    }
    return {};
}

std::string messageOf(const Finding& finding) {
    std::string message = finding.facts;
    for (const std::string* more : {&finding.cause, &finding.fix}) message += more->empty() ? "" : " " + *more;
    return message;
}

std::string describePlace(const Finding& finding) {
    std::string place = finding.lastStep > finding.step ? fmt::format("steps {}–{}", finding.step, finding.lastStep)
                                                        : fmt::format("step {}", finding.step);
    if (finding.branch != 0) place = fmt::format("branch {}, {}", finding.branch, place);
    const std::string rank = finding.rank ? fmt::format("rank{}", *finding.rank) : "";
    if (finding.rank) place = fmt::format("rank {}, {}", *finding.rank, place);
    if (!finding.trace.empty() && (rank.empty() || Path(finding.trace).stem().extension() != "." + rank))
        place = fmt::format("{}, {}", finding.trace, place);
    return finding.layer ? fmt::format("{}, layer {}", place, *finding.layer) : place;
}

std::string describeUnclosed() {
    return "steps may be missing. The trace is damaged or was copied without its -wal file, or its program is still "
           "running, was killed or ran out of disk";
}

std::string describeCoverage(const Verdict& verdict) {
    if (!verdict.reference || verdict.reference->steps == 0) return "";
    const auto [steps, judged, tolerance] = *verdict.reference;
    if (judged == 0) return "The reference could not check any step.";
    return fmt::format("The reference checked {} of {}, to within {:.2g}%.", judged, countOf(steps, "step"),
                       100 * tolerance);
}

std::string describeNoFindings(const Verdict& verdict, int64_t steps) {
    const std::string coverage = describeCoverage(verdict);
    const std::string outcome =
        describeUnjudged(verdict).empty()
            ? fmt::format("No findings in {}.", countOf(steps, "step"))
            : fmt::format("{}No errors in {}, but not everything was checked.",
                          verdict.complete == false ? "The verdict is incomplete. " : "", countOf(steps, "step"));
    return coverage.empty() ? outcome : outcome + " " + coverage;
}

std::vector<std::string> describeLost(const Verdict& verdict) {
    std::vector<std::string> lines;
    lines.reserve(verdict.lost.size());
    for (const std::string& why : verdict.lost) lines.push_back("incomplete: " + why);
    return lines;
}

std::vector<std::string> describeUnjudged(const Verdict& verdict) {
    std::vector<std::string> lines = describeLost(verdict);
    for (const auto& [rule, why] : verdict.unchecked) lines.push_back(fmt::format("not checked [{}] {}", rule, why));
    for (const std::string& remark : verdict.remarks) lines.push_back("remark: " + remark);
    return lines;
}

std::vector<std::string> describeScope(const Verdict& verdict) {
    std::vector<std::string> lines = describeUnjudged(verdict);
    if (!verdict.heard.empty()) lines.push_back(fmt::format("witnesses heard: {}", fmt::join(verdict.heard, ", ")));
    for (const std::string& note : verdict.notes) lines.push_back("note: " + note);
    return lines;
}

std::vector<std::string> describeLimits(const TokenLimits& limits) {
    std::vector<std::string> settings;
    const auto add = [&](const char* name, const auto& value) {
        if (value) settings.push_back(fmt::format("{}={}", name, *value));
    };
    const auto addList = [&](const char* name, const auto& values) {
        if (!values.empty()) settings.push_back(fmt::format("{}=({} listed)", name, values.size()));
    };
    add("min_p", limits.minP);
    add("no_repeat_ngram_size", limits.noRepeatNgramSize);
    add("min_new_tokens", limits.minNewTokens);
    add("min_length", limits.minLength);
    addList("bad_words_ids", limits.badWordsIds);
    addList("suppress_tokens", limits.suppressTokens);
    addList("begin_suppress_tokens", limits.beginSuppressTokens);
    return settings;
}

std::string describeOptions(const SessionInfo& session) {
    std::string flags = fmt::format("--dtype {} --devices {} --cache {}", session.load.dtype,
                                    fmt::join(session.load.devices, ","), session.run.cache);
    const auto add = [&](const char* flag, const auto& value) {
        if (value) flags += fmt::format(" {} {}", flag, *value);
    };
    const Sampling& sampling = session.run.sampling;
    if (session.load.tp > 1) flags += fmt::format(" --tp {}", session.load.tp);
    add("--max-cache-len", session.run.maxCacheLen);
    add("--prefill-chunk", session.run.prefillChunk);
    add("--temperature", sampling.temperature);
    add("--top-k", sampling.topK);
    add("--top-p", sampling.topP);
    add("--repetition-penalty", sampling.repetitionPenalty);
    if (!isGreedy(sampling) && !session.redacted) flags += fmt::format(" --seed {}", sampling.seed);
    if (const auto limits = describeLimits(sampling.limits); !limits.empty())
        flags += fmt::format(" --generation-config ({})", fmt::join(limits, ", "));
    std::vector<std::string> plan;
    for (const auto& [module, style] : session.load.tpPlan) plan.push_back(fmt::format("{}: {}", module, style));
    return plan.empty() ? flags : fmt::format("{} --tp-plan ({})", flags, fmt::join(plan, ", "));
}

std::string describeKind(const LayerInfo& layer) {
    static const std::map<std::string, std::string> names{
        {"mamba", "Mamba"}, {"mamba2", "Mamba-2"}, {"mlp", "MLP"}, {"moe", "MoE"}};
    std::vector<std::string> parts;
    for (const ModuleInfo& block : layer.blocks) {
        const bool slides = block.kind == "attention" && layer.window;
        parts.push_back(slides ? "sliding attention" : names.contains(block.kind) ? names.at(block.kind) : block.kind);
    }
    return fmt::format("{}", fmt::join(parts, " + "));
}

std::string describeSizes(const ModuleInfo& block) {
    std::vector<std::string> parts;
    for (const auto& [name, size] : block.sizes) {
        parts.push_back(fmt::format("{} {}", name, size));
        std::ranges::replace(parts.back(), '_', ' ');
    }
    return fmt::format("{}", fmt::join(parts, ", "));
}

std::string describeModel(const ModelInfo& model) {
    const auto parameters = static_cast<double>(model.parameters);
    const auto [unit, letter] = parameters >= 1e9   ? std::pair(1e9, 'B')
                                : parameters >= 1e6 ? std::pair(1e6, 'M')
                                                    : std::pair(1e3, 'K');
    return fmt::format("{}, {}, {:.3g}{} parameters, {}", model.family, countOf(std::ssize(model.layers), "layer"),
                       parameters / unit, letter, model.dtype);
}

std::vector<Holding> weightsByDevice(const ModelInfo& model) {
    std::map<std::string, int64_t> bytes;
    const auto add = [&](const std::vector<Holding>& holdings) {
        for (const Holding& holding : holdings) bytes[holding.device] += holding.bytes;
    };
    add(model.embeddingWeights);
    add(model.headWeights);
    for (const LayerInfo& layer : model.layers) add(layer.weights);
    std::vector<Holding> totals;
    totals.reserve(model.devices.size());
    for (const DeviceInfo& device : model.devices) totals.push_back({device.name, bytes[device.name]});
    return totals;
}

}  // namespace genscope
