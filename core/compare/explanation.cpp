#include "core/compare/explanation.h"

#include <algorithm>
#include <cmath>
#include <numeric>

#include <fmt/format.h>

#include "core/base/strings.h"
#include "core/compare/prompts.h"
#include "core/trace/describe.h"
#include "core/trace/vocabulary.h"

namespace genscope {
namespace {

using Why = Divergence::Kind;

constexpr const char* kRoundingCause = "The two agree when both are run in float32, so rounding is the cause.";

ModelContents contentsOf(const TraceReader& trace, int64_t model) {
    for (ModelContents& each : trace.attachments<ModelContents>()) {
        if (trace.steps().numbers().contains(each.step) && trace.steps()[each.step].model == model) return each;
    }
    return {};
}

std::string joined(const std::string& first, const std::string& second) {
    return first.empty() || second.empty() ? first + second : first + " " + second;
}

bool mayAttend(const Stage& stage) {
    return stage.isInLayer() && stage.isFirstInLayer;
}

/// What an agreement is worth, where rounding leaves room for an error that matters.
std::string describeSlack(const TraceDiff& diff) {
    constexpr float kLeast = 0.01F;
    const float limit = medianOf(diff.errors.limits);
    if (!diff.hasLayers || !(limit > kLeast)) return "";
    return fmt::format("Rounding could hide an error of about {} in one part.", formatDistance(limit));
}

float largestErrorIn(const TraceDiff& diff) {
    return std::accumulate(diff.errors.typical.begin(), diff.errors.typical.end(), 0.0F, std::fmaxf);
}

std::string describeWeight(const WeightDifference& weight) {
    return fmt::format("The weight {} {}.", weight.name, describeHow(weight));
}

std::string listChanges(std::span<const Difference> differences, const std::function<bool(const Difference&)>& counts) {
    constexpr size_t kMostListed = 3;
    std::vector<std::string> changes;
    for (const Difference& each : differences) {
        if (counts(each) && changes.size() < kMostListed) changes.push_back(describeChange(each));
    }
    return fmt::to_string(fmt::join(changes, "; "));
}

}  // namespace

std::optional<bool> Explanation::diverges() const {
    return cause || diff.whyNot.empty() ? std::optional(cause.has_value()) : std::nullopt;
}

std::string describeWhere(const Explanation& explanation) {
    const auto& first = explanation.diff.first;
    const auto& cause = explanation.cause;
    if (!cause || !first || cause->facts.starts_with(first->message)) return "";
    return fmt::format("The runs diverge at step {}, position {}{} [{}].", cause->step, first->position.value_or(0),
                       cause->layer ? fmt::format(", layer {}", *cause->layer) : "", cause->rule);
}

std::string headlineOf(const Explanation& explanation, const std::string& agreement) {
    const bool wasRun = !explanation.diff.stages.empty() || !explanation.diff.whyNot.empty();
    return explanation.cause ? messageOf(*explanation.cause)
           : !wasRun         ? agreement + " in their files."
                             : describeOutcome(explanation.diff, agreement, !explanation.incomplete.empty());
}

std::string describeDrift(const Drift& drift) {
    return fmt::format("The KL divergence is {:.2g}, and the top token agrees at {:.0f}% of {}.", drift.klDivergence,
                       100 * drift.agreement, countOf(drift.positions, "position"));
}

std::string describeDifference(const Difference& difference) {
    if (difference.kind == "weight") return difference.name + " " + difference.effect;
    return describeChange(difference) + (difference.effect.empty() ? "" : ". It " + difference.effect);
}

std::vector<std::string> summariseDifferences(std::span<const Difference> differences) {
    constexpr int64_t kMostOfKind = 5;
    std::vector<std::string> lines;
    std::map<std::string, int64_t> counts;
    std::vector<float> rounded;
    for (const Difference& each : differences) {
        if (each.rounding) {
            rounded.push_back(*each.rounding);
        } else if (++counts[each.kind] <= kMostOfKind) {
            lines.push_back(fmt::format("{}: {}.", each.kind, describeDifference(each)));
        }
    }
    for (const auto& [kind, count] : counts) {
        if (count > kMostOfKind) lines.push_back(fmt::format("{}: and {} more.", kind, count - kMostOfKind));
    }
    if (!rounded.empty()) {
        lines.push_back(fmt::format("weight: rounding or quantisation changes {}, typically by {} and at most by {}.",
                                    countOf(std::ssize(rounded), "tensor"), formatDistance(medianOf(rounded)),
                                    formatDistance(std::ranges::max(rounded))));
    }
    return lines;
}

Difference differenceOf(const WeightDifference& weight) {
    const auto orNothing = [](const std::string& text) { return text.empty() ? std::nullopt : std::optional(text); };
    return {"weight",
            weight.name,
            orNothing(weight.inA),
            orNothing(weight.inB),
            describeHow(weight),
            weight.isFault(),
            weight.kind == WeightDifference::Kind::Rounded ? std::optional(weight.error) : std::nullopt};
}

void blame(Finding& cause, const WeightDifference& weight) {
    cause.rule = "weight-mismatch";
    cause.cause = describeWeight(weight);
    cause.fix = adviceOn(weight);
    cause.part = moduleOf(weight);
}

Finding causeOf(const char* rule, std::string facts, std::string cause, std::string fix) {
    return {
        .rule = rule, .severity = kError, .facts = std::move(facts), .cause = std::move(cause), .fix = std::move(fix)};
}

Explainer::Explainer(const TraceReader& a, const TraceReader& b, bool expectsSameLength, const Progress& progress,
                     std::optional<WeightComparison> weights)
    : traces_{&a, &b}, weights_(std::move(weights)) {
    const bool wereGiven = weights_.has_value();
    const auto weightError = [&](int64_t inA, int64_t inB) {
        contents_ = {contentsOf(a, inA), contentsOf(b, inB)};
        if (!wereGiven) weights_ = compareWeights(contents_[0].weights, contents_[1].weights);
        const ModelInfo& ofA = a.model(inA);
        const ModelInfo& ofB = b.model(inB);
        const double ofTypes =
            ofA.weightsDigest == ofB.weightsDigest ? 0 : std::hypot(ofA.weightError, ofB.weightError);
        return std::max(weights_.value_or(WeightComparison()).rounding, static_cast<float>(ofTypes));
    };
    TraceDiff& diff = told_.diff = compareTraces(a, b, progress, {weightError, expectsSameLength});
    for (size_t side = 0; side < 2; ++side) {
        const TraceReader& trace = *traces_.at(side);
        told_.names.at(side) = trace.path().filename();
        if (trace.mayLackSteps()) told_.incomplete.push_back(trace.path());
        for (const std::vector<int64_t>& ids : {diff.sequences.at(side), diff.predictions.at(side).ids}) {
            for (const int64_t id : ids) {
                const auto piece = piecesOf(side)(id);
                if (const auto either = piece ? piece : piecesOf(1 - side)(id)) told_.pieces.at(side)[id] = *either;
            }
        }
    }
    listDifferences();
    if (!diff.first) {
        told_.notes = describeUncompared(diff);
        if (std::string note = describeSlack(diff); !note.empty()) told_.notes.push_back(std::move(note));
        return;
    }
    const Divergence& first = *diff.first;
    const auto step = b.record(first.inB.step);
    Finding& cause = told_.cause.emplace(causeOf("part-mismatch", first.message));
    cause.step = cause.lastStep = step->step;
    cause.row = first.inB.row;
    cause.request = step->sequenceAt(first.inB.row, first.inB.index).request;
    cause.branch = b.branch();
    cause.source = step->source;
    if (const SourceLine line = sourceLineOf(step->source); line.number > 0)
        cause.places = {{line.file, line.number, step->sourceFunction, line.text}};
    if (first.kind == Why::Input) explainInput(cause);
    if (first.kind == Why::Numbers) explainNumbers(cause);
    if (first.kind == Why::Choice) explainChoice(cause);
    if (first.kind == Why::Stop) explainStop(cause);
    if (told_.opening.empty()) told_.opening = cause.facts;
}

PieceOf Explainer::piecesOf(size_t side) const {
    const int64_t model = side == 0 ? told_.diff.modelInA : told_.diff.modelInB;
    return [trace = traces_.at(side), model](int64_t id) { return trace->piece(model, id); };
}

std::optional<Request> Explainer::requestAt(size_t side) const {
    const TraceReader& trace = *traces_.at(side);
    const auto& first = told_.diff.first;
    const Where where = !first ? Where{trace.steps().first()} : side == 0 ? first->inA : first->inB;
    const auto step = trace.recordOrStandIn(where.step);
    const auto id = step->sequences.empty() ? std::nullopt : step->sequenceAt(where.row, where.index).request;
    const auto request = id ? trace.request(*id) : std::nullopt;
    return request && !request->inferred ? request : std::nullopt;
}

void Explainer::listDifferences() {
    const auto add = [&](const std::vector<Difference>& more, bool needsBoth) {
        std::ranges::copy_if(more, std::back_inserter(told_.differences),
                             [&](const Difference& each) { return !needsBoth || (each.a && each.b); });
    };
    const auto& [a, b] = contents_;
    const std::vector<Difference> packages =
        differencesOf("package", traces_[0]->session().versions, traces_[1]->session().versions);
    add(packages, true);
    // A port holds the bare file, where transformers has filled in its defaults.
    const bool areAlike =
        packages.empty() && a.config.contains("attn_implementation") == b.config.contains("attn_implementation");
    const bool haveTypes = a.config.contains("model_type") && b.config.contains("model_type");
    if (!haveTypes || a.config.at("model_type") == b.config.at("model_type"))
        add(configDifferences(a.config, b.config, !haveTypes || !areAlike), false);
    add(differencesOf("tokenizer", a.tokenizer, b.tokenizer), true);
    if (!a.tokenizer.empty() && !b.tokenizer.empty() && a.chatTemplate != b.chatTemplate)
        told_.differences.push_back({"template", "chat_template", a.chatTemplate, b.chatTemplate, ""});
    std::array<Settings, 2> settings;
    for (size_t side = 0; side < 2; ++side) {
        if (const auto request = requestAt(side); request && requestAt(1 - side)) settings.at(side) = request->settings;
        std::erase_if(settings.at(side), [](const auto& each) { return each.first.starts_with("reused "); });
        settings.at(side)["dtype"] =
            traces_.at(side)->model(side == 0 ? told_.diff.modelInA : told_.diff.modelInB).dtype;
    }
    add(differencesOf("setting", settings[0], settings[1]), false);
    for (const WeightDifference& each : weights_.value_or(WeightComparison()).differences) {
        if (each.kind != WeightDifference::Kind::Regrouped) told_.differences.push_back(differenceOf(each));
    }
}

void Explainer::explainInput(Finding& cause) const {
    const TraceDiff& diff = told_.diff;
    const auto position = static_cast<size_t>(diff.first->position.value_or(0));
    const auto& [a, b] = diff.prompts;
    if (a == b || position > std::max(a.size(), b.size())) {
        const Where at = diff.first->inB;
        const Where due = diff.first->inA;
        const auto spelled = [&](size_t side, Where where) {
            const int64_t id = traces_.at(side)->record(where.step)->idAt(where.row, where.index);
            return id == kNoToken ? "an embedding row" : describeToken(id, piecesOf(side));
        };
        cause.rule = "input-mismatch";
        cause.facts += fmt::format(" The second is fed {}, and the first {}.", spelled(1, at), spelled(0, due));
        return;
    }
    cause.rule = "prompt-mismatch";
    cause.facts = "The two runs are given different prompts. " + describePrompts(a, b, piecesOf(0), piecesOf(1));
    const auto shapesIds = [](const Difference& each) {
        return each.kind == "tokenizer" && each.name != "decoder" && each.name != "padding_side";
    };
    if (const std::string changes = listChanges(told_.differences, shapesIds); !changes.empty())
        cause.facts += " Their tokenizers differ: " + changes + ".";
    if (std::ranges::count(told_.differences, "template", &Difference::kind) > 0)
        cause.facts += " Their chat templates differ.";
}

bool Explainer::blameWeight(Finding& cause, const Stage& stage) const {
    const WeightDifference* wrong =
        weights_ ? weightBehind(*weights_, traces_[1]->model(told_.diff.modelInB), stage) : nullptr;
    if (wrong == nullptr) return false;

    // Under another name, a tensor may rightly have had a scale or an offset folded into it.
    if (!wrong->hasSameName) {
        cause.facts += " " + describeWeight(*wrong);
        return false;
    }
    blame(cause, *wrong);
    return true;
}

void Explainer::blameSetting(Finding& cause, const Stage& stage) const {
    const std::string changes = listChanges(told_.differences, [&](const Difference& each) {
        const bool isOfText =
            each.name.ends_with("token_id") || each.name.ends_with("dtype") || each.name == "model_type";
        return each.kind == "config" && !isOfText && (mayAttend(stage) || !concernsAttention(each.name));
    });
    if (!changes.empty()) cause.facts += " Their configs differ: " + changes + ".";
}

std::string Explainer::describeAttention(const Stage& stage) {
    const Divergence& first = *told_.diff.first;
    std::array<std::optional<int64_t>, 2> keys;
    std::array<bool, 2> isPlainlyCausal{};
    std::array<std::optional<int64_t>, 2> given;
    std::array<std::optional<int64_t>, 2> positions;
    // An infinite score stays infinite under its mask, and so looks as if it were seen.
    for (size_t side = 0; side < 2 && stage.isInLayer() && first.stage && std::isfinite(first.stage->distance);
         ++side) {
        const Where where = side == 0 ? first.inA : first.inB;
        const auto step = traces_.at(side)->record(where.step);
        const LayerRecord* layer = step->findLayer(side == 0 ? stage.layerInA : stage.layerInB);
        const MaskRecord* mask = layer != nullptr && layer->mask ? &step->masks[*layer->mask] : nullptr;
        if (mayAttend(stage) && mask != nullptr && mask->kind != kRecurrent && fits(*mask, *step)) {
            keys.at(side) = countIn(slotsSeen(*mask, where.row, where.index));
            isPlainlyCausal.at(side) = keys.at(side) == mask->keys - (step->fed - 1 - where.index);
        }
        const std::vector<int64_t>& applied = step->appliedPositions.values;
        given.at(side) = step->positionAt(where.row, where.index);
        positions.at(side) =
            applied.empty() ? given.at(side) : std::optional(applied[where.row * step->fed + where.index]);
    }
    std::string facts;
    attention_.masksDiffer = keys[0] && keys[1] && keys[0] != keys[1];
    // A causal mask over the wrong keys is not at fault.
    attention_.keysDiffer = attention_.masksDiffer && isPlainlyCausal[0] && isPlainlyCausal[1];
    if (attention_.keysDiffer) {
        facts =
            fmt::format("Attention is handed too {} keys: one query sees {} in the second run, and {} in the first.",
                        keys[1] < keys[0] ? "few" : "many", *keys[1], *keys[0]);
    } else if (attention_.masksDiffer)
        facts = fmt::format("The attention masks differ: one query sees {} in the second run, and {} in the first.",
                            countOf(*keys[1], "key"), *keys[0]);
    attention_.positionsDiffer = positions[0] >= 0 && positions[1] >= 0 && positions[0] != positions[1];
    attention_.isGivenPositions = attention_.positionsDiffer && given[1] == positions[1];
    attention_.start = positions[1].value_or(0) - first.inB.index;
    if (attention_.positionsDiffer)
        facts = joined(facts, fmt::format("One token has position {} in the second run, and {} in the first.",
                                          *positions[1], *positions[0]));
    return facts;
}

std::string Explainer::describeLayersRun() const {
    const Divergence& first = *told_.diff.first;
    const size_t inA = traces_[0]->record(first.inA.step)->layers.size();
    const auto step = traces_[1]->record(first.inB.step);
    const auto listed = traces_[1]->model(step->model).layers.size();
    const auto paired = static_cast<size_t>(std::ranges::count(told_.diff.stages, Stage::Kind::Layer, &Stage::kind));
    const bool areGrouped =
        told_.diff.stages[told_.diff.stages.size() - 2].layerInB + 1 == static_cast<int64_t>(listed) && paired == inA;
    if (step->layers.empty() || inA == 0 || inA == step->layers.size() || (areGrouped && listed == step->layers.size()))
        return "";
    for (int64_t layer = 0; layer < static_cast<int64_t>(listed); ++layer) {
        if (step->findLayer(layer) == nullptr)
            return fmt::format("The second run never calls {}.", traces_[1]->model(step->model).layers[layer].name);
    }
    return fmt::format("The second run has {}, and the first has {}.", countOf(std::ssize(step->layers), "layer"), inA);
}

void Explainer::explainNumbers(Finding& cause) {
    const WrongStage wrong = told_.diff.first->stage.value_or(WrongStage());
    const Stage& stage = told_.diff.stages[wrong.stage];
    if (wrong.buildsUp) {
        cause.facts = fmt::format(
            "No one part stands out, but an error builds up through the layers. What a part adds typically differs by "
            "{}, where rounding explains {}.",
            formatDistance(wrong.distance), formatDistance(wrong.limit));
        cause.fix = "Look at what every layer does, such as its norms.";
        told_.opening = cause.facts;
        if (!blameWeight(cause, stage)) blameSetting(cause, stage);
        return;
    }
    if (stage.isInLayer()) {
        cause.layer = stage.layerInB;
        cause.part = stage.name;
    }
    const std::string figures =
        std::isinf(wrong.distance) ? "is not finite in one of the runs"
        : formatDistance(wrong.distance) == formatDistance(wrong.limit)
            ? fmt::format("differs by {}, which is just more than rounding explains", formatDistance(wrong.distance))
            : fmt::format("differs by {}, where rounding explains {}", formatDistance(wrong.distance),
                          formatDistance(wrong.limit));
    cause.facts = stage.isInLayer() ? fmt::format("The first part to add an error is {}: at step {}, what it adds {}.",
                                                  stage.name, cause.step, figures)
                  : stage.kind == Stage::Kind::Input
                      ? fmt::format("At step {}, the decoder is fed embedding rows, and each {}.", cause.step, figures)
                  : told_.diff.hasLayers
                      ? fmt::format("Every layer agrees, but at step {} the head's output {}.", cause.step, figures)
                      : cause.facts;
    const Divergence& first = *told_.diff.first;
    const auto step = traces_[0]->record(first.inA.step);
    if (const std::string owner = describeOwner(*step, step->sequenceAt(first.inA.row, first.inA.index));
        !owner.empty())
        cause.facts += fmt::format(" It starts at position {}{}, as the first run counts them.",
                                   first.position.value_or(0), owner);
    cause.cause = describeLayersRun();
    told_.opening = cause.facts;
    isCertain_ = !cause.cause.empty() || blameWeight(cause, stage);
    if (isCertain_) return;
    const std::string ofAttention = describeAttention(stage);
    told_.opening = joined(told_.opening, ofAttention);
    cause.facts = joined(cause.facts, ofAttention);
    blameSetting(cause, stage);
}

void Explainer::explainChoice(Finding& cause) const {
    const Divergence& first = *told_.diff.first;
    const auto taken = [&](size_t side, Where where) {
        const auto step = traces_.at(side)->record(where.step);
        const SequenceRecord& sequence = step->sequenceAt(where.row, where.index);
        const std::vector<int64_t>& ids = told_.diff.sequences.at(side);
        const auto position = static_cast<size_t>(first.position.value_or(0));
        const int64_t id = position < ids.size() ? ids[position] : step->chosenFor(sequence);
        const RowRecord* outcome = step->outcomeOf(sequence);
        const std::vector<int64_t> top = outcome != nullptr ? outcome->top.ids : std::vector<int64_t>();
        const auto rank = std::ranges::find(top, id) - top.begin();
        return describeToken(id, piecesOf(side)) +
               (top.empty()              ? ""
                : rank == 0              ? ", the likeliest,"
                : rank < std::ssize(top) ? fmt::format(", number {} by its logit,", rank + 1)
                                         : fmt::format(", which is not among the {} likeliest,", top.size()));
    };
    std::string ofFirst = taken(0, first.inA);
    if (ofFirst.ends_with(',')) ofFirst.pop_back();
    cause.rule = "choice-mismatch";
    cause.facts = fmt::format("{} at step {} the second run chooses {} and the first chooses {}.",
                              told_.diff.hasLogits ? "The logits agree, but" : "The inputs agree, but", cause.step,
                              taken(1, first.inB), ofFirst);
    const std::string changes = listChanges(told_.differences, [](const Difference& each) {
        return each.kind == "setting" && each.name != "dtype" && each.name != setting::kMaxNewTokens &&
               each.name != setting::kMaxLength;
    });
    const auto asked = requestAt(0);
    const std::string processors = asked ? decodingOf(*asked).processors.value_or("") : "";
    if (!changes.empty()) {
        cause.facts += " Their settings differ: " + changes + ".";
    } else if (!processors.empty() && !requestAt(1)) {
        cause.facts += " The first run applies " + processors + ".";
    }
}

void Explainer::explainStop(Finding& cause) const {
    const TraceDiff& diff = told_.diff;
    const auto position = static_cast<size_t>(diff.first->position.value_or(0));
    const bool firstStops = diff.sequences[0].size() < diff.sequences[1].size();
    const std::vector<int64_t>& longer = diff.sequences.at(firstStops ? 1 : 0);
    const std::string token =
        position < longer.size() ? describeToken(longer[position], piecesOf(firstStops ? 1 : 0)) : "that token";
    const Where where = firstStops ? diff.first->inA : diff.first->inB;
    const auto step = traces_.at(firstStops ? 0 : 1)->record(where.step);
    const RowRecord* outcome = step->outcomeOf(step->sequenceAt(where.row, where.index));
    const std::string reason = outcome == nullptr ? "" : outcome->stop;
    cause.rule = "stop-mismatch";
    cause.facts = fmt::format("The tokens agree, but the {} run stops after {} at position {}{}, and the {} goes on.",
                              firstStops ? "first" : "second", token, position,
                              reason == "eos"        ? ", which it takes for an EOS"
                              : reason == "criteria" ? ", because of a stopping criterion"
                                                     : "",
                              firstStops ? "second" : "first");
    const std::string changes = listChanges(told_.differences, [](const Difference& each) {
        return each.name.find("eos") != std::string::npos || each.name.find("stop") != std::string::npos ||
               each.name == "criteria";
    });
    if (!changes.empty()) cause.facts += " Their settings differ: " + changes + ".";
    if (reason.empty()) cause.fix = "Check the loop's stop condition and its limit on new tokens.";
}

float Explainer::noiseOfTypes() const {
    return noiseOf(traces_[0]->model(told_.diff.modelInA).dtype, traces_[1]->model(told_.diff.modelInB).dtype);
}

bool Explainer::mayBeSharpened() const {
    const auto& first = told_.diff.first;
    const bool isOfNumbers = first && first->stage && std::isfinite(first->stage->distance) && !isCertain_;
    const bool isAfterPrompt = first && first->kind == Why::Input &&
                               first->position >= std::ssize(told_.diff.prompts[0]) && !told_.diff.hasLogits;
    // Quantised weights are as far apart in float32.
    return told_.diff.hasLayers && (!first || isOfNumbers || isAfterPrompt) &&
           (!weights_ || weights_->rounding < noiseOfTypes());
}

bool Explainer::yieldsTo(Explainer& sharp) {
    const TraceDiff& diff = sharp.told_.diff;
    if (!diff.hasLayers || (diff.first && diff.first->kind == Why::Failure)) return false;
    const float error = largestErrorIn(diff);
    if (diff.first && (diff.first->kind != Why::Numbers || error > noiseOfTypes())) {
        sharp.told_.differences = told_.differences;
        sharp.told_.notes.emplace_back("The figures are from a run of each in float32, where rounding hides nothing.");
        return true;
    }
    isOfRounding_ = true;
    if (told_.cause) {
        told_.cause->facts = told_.opening;
        told_.cause->cause = kRoundingCause;
        return false;
    }
    told_.notes = describeUncompared(told_.diff);
    told_.notes.push_back(
        fmt::format("When both are run in float32, no part differs by more than {}.", formatDistance(error)));
    return false;
}

std::optional<std::array<OperationSlice, 2>> Explainer::wanted() const {
    const auto& first = told_.diff.first;
    if (!first || first->kind == Why::Failure || first->kind == Why::Stop ||
        (!told_.diff.hasLayers && first->kind == Why::Numbers))
        return std::nullopt;

    if (first->stage && first->stage->buildsUp) return std::nullopt;
    const Stage stage = first->stage ? told_.diff.stages[first->stage->stage] : Stage{Stage::Kind::Input};
    const char* target = first->kind == Why::Choice          ? "choice"
                         : stage.isInLayer()                 ? "layer"
                         : stage.kind == Stage::Kind::Logits ? "logits"
                                                             : "input";
    return std::array{OperationSlice{first->inA.step, target, stage.layerInA, first->inA.row, first->inA.index},
                      OperationSlice{first->inB.step, target, stage.layerInB, first->inB.row, first->inB.index}};
}

void Explainer::addOperations(const OperationSlice& a, const OperationSlice& b) {
    if (!told_.cause || !told_.diff.first) return;
    Finding& cause = *told_.cause;
    const TraceDiff& diff = told_.diff;

    const float ofLogits = diff.errors.typical.empty() ? NAN : diff.errors.typical.back();
    const WrongStage wrong = diff.first->stage.value_or(WrongStage{.noise = std::fmax(2 * ofLogits, 1e-6F)});
    // Tight enough to see where an error starts, which may be far smaller there than it grows to be.
    const float least = 2 * wrong.noise;
    const OperationHints hints{.tolerances = {std::clamp(wrong.distance / 8, least, 3 * least), noiseOfTypes()},
                               .weights = weights_ ? &*weights_ : nullptr,
                               .attention = attention_,
                               .fedInA = traces_[0]->steps()[diff.first->inA.step].fed,
                               .fedInB = traces_[1]->steps()[diff.first->inB.step].fed,
                               .settingWith = [&](double value, bool ofFirst) {
                                   return keyWithValue(contents_.at(ofFirst ? 0 : 1).config, value);
                               }};
    const std::optional<OperationCause> found = explainOperations(a, b, hints);
    if (!found || (isOfRounding_ && found->isInherited)) return;
    std::vector<SourcePlace> places = found->places;
    std::ranges::copy_if(cause.places, std::back_inserter(places),
                         [&](const SourcePlace& each) { return std::ranges::count(found->places, each) == 0; });
    cause.places = std::move(places);
    told_.lineInFirst = found->inFirst;
    if (isCertain_ && found->cause.find("never loaded") == std::string::npos) return;
    cause.facts = joined(told_.opening, found->facts);
    cause.cause = found->cause;
    cause.fix = found->fix;
    if (isOfRounding_) cause.cause = joined(kRoundingCause, found->isOfPrecision ? cause.cause : "");
    if (!found->part.empty()) cause.part = found->part;
    isCertain_ = found->isNonFinite;
    if (diff.first->stage && cause.cause.empty()) blameSetting(cause, diff.stages[wrong.stage]);
}

void Explainer::addFindings(const Verdict& a, const Verdict& b) {
    if (!told_.cause || isCertain_) return;
    Finding& cause = *told_.cause;
    const bool isFailure = told_.diff.first && told_.diff.first->kind == Why::Failure;
    // A wrong choice shows to a rule only in the step that is fed it.
    const int64_t latest = cause.step + (told_.diff.first && told_.diff.first->stage ? 0 : 1);
    for (const Finding& finding : b.findings) {
        // These say where the numbers are wrong, which the comparison knows better.
        const bool isVague = finding.rule == "non-finite" || finding.rule == "witness-mismatch" ||
                             (finding.rule == "reference-mismatch" && finding.proof.empty());
        const bool isOfPrompt = cause.rule == "prompt-mismatch" && finding.rule == "prompt-form";
        if ((!isError(finding) && !isOfPrompt) || (isVague && !isFailure) || finding.step > latest ||
            std::ranges::count(a.findings, finding.rule, &Finding::rule) > 0)
            continue;
        Finding merged = finding;
        merged.facts = joined(isFailure ? "" : cause.facts, finding.facts);
        merged.part = cause.part.empty() ? finding.part : cause.part;
        if (finding.cause.empty())
            std::tie(merged.cause, merged.fix) = std::pair(cause.cause, cause.fix.empty() ? finding.fix : cause.fix);
        if (!isFailure && cause.places.size() > 1) merged.places = cause.places;
        for (SourcePlace& place : merged.places) {
            for (const SourcePlace& quoted : cause.places) {
                if (place.line == quoted.line && place.file == quoted.file) place.statement = quoted.statement;
            }
        }

        cause = std::move(merged);
        return;
    }
}

}  // namespace genscope
