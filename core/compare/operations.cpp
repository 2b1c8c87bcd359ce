#include "core/compare/operations.h"

#include <algorithm>
#include <cmath>
#include <ranges>

#include <fmt/format.h>

#include "core/base/strings.h"
#include "core/compare/descent.h"
#include "core/compare/nodes.h"
#include "core/compare/operation_words.h"

namespace genscope {
namespace {

/// "q_proj.weight", which is what stays of a name when a model is wrapped or taken apart.
std::string_view endOfName(std::string_view name) {
    return name.substr(name.substr(0, name.rfind('.')).rfind('.') + 1);
}

bool initialises(const Operation& operation) {
    static const std::vector<std::string> kNames = splitList(
        "uniform normal kaiming_uniform kaiming_normal xavier_uniform xavier_normal trunc_normal randn rand fill zero "
        "zeros ones empty empty_like constant");
    return std::ranges::count(kNames, operation.name) > 0;
}

}  // namespace

bool doSameWork(const Operation& a, const Operation& b) {
    const OperationKind kind = kindOf(a);
    return a.name == b.name ||
           (kind == kindOf(b) && (kind == OperationKind::Product || kind == OperationKind::Nonlinearity));
}

Descent::Descent(const OperationSlice& a, const OperationSlice& b, const OperationHints& hints)
    : hints_(hints),
      a_(a, b, hints.tolerances, hints.fedInA > hints.fedInB),
      b_(b, a, hints.tolerances, hints.fedInB > hints.fedInA),
      ofA_(a_.onInput()),
      isGivenStart_(std::ranges::count(b.numbers, hints.attention.start) > 0) {
    for (At index = 0; index < a_.size(); ++index) {
        if (!a_[index].places.empty()) linesOfA_.emplace(a_[index].places[0].function, a_[index].places[0].statement);
    }
}

Found Descent::explain() const {
    const std::vector<At> frontier = b_.onInput();
    if (frontier.empty()) return std::nullopt;
    const At x = frontier[0];
    if (!b_[x].isData) return madeAt(frontier);
    if (Found found = hints_.attention.keysDiffer ? inKeys() : std::nullopt) return found;
    if (hints_.attention.masksDiffer) return inMask(x);
    if (Found found = b_[x].name.empty() && !b_[x].isEarlier ? inStream(x) : std::nullopt) return found;
    if (Found found = inSharedCache(x)) return found;
    if (Found found = inResult(x)) return found;
    const std::optional<At> y = counterpartOf(x);
    if (Found found = hints_.attention.positionsDiffer ? inPositions() : std::nullopt) return found;
    Found found = inWeight(x, y);
    if (!found) found = inRotation(x);
    if (!found) found = inTables(x, y);
    if (!found && y) found = inOperands(x, *y);
    if (!found && y) found = inArguments(x, *y);
    if (!found && y && !doSameWork(a_[*y], b_[x])) found = inLaterProduct(x, *y);
    if (!found && y) found = inSplit(x, *y);
    if (!found) found = sideBySide(x, y);
    if (found->cause.empty()) found->cause = describeFrequencies(x);
    if (found->cause.empty()) found->facts += describeRouting();
    addPlaces(*found, b_[x]);
    if (!found->inFirst && y && !a_[*y].places.empty()) found->inFirst = a_[*y].places[0];
    return found;
}

/// Code that both programs run is the less likely to be at fault.
bool Descent::isOwnLine(At index) const {
    const auto& places = b_[index].places;
    return !places.empty() && !linesOfA_.contains({places[0].function, places[0].statement});
}

bool Descent::holdsSame(At inB, At inA, FloatArray Operation::* array) const {
    const std::array<const FloatArray*, 1> theirs{&(a_[inA].*array)};
    return !b_[inB].values.values.empty() && !theirs[0]->values.empty() &&
           distanceAmong(b_[inB].values, theirs, b_.toleranceFor(inB)) <= b_.toleranceFor(inB);
}

bool Descent::sharesOperand(At operand, At y) const {
    const std::vector<At> own = b_.movesBehind(operand);
    return std::ranges::any_of(a_.dataInputs(y), [&](At input) {
        const std::vector<At> theirs = a_.movesBehind(input);
        return std::ranges::any_of(std::array{own.front(), own.back()}, [&](At inB) {
            return holdsSame(inB, theirs.front()) || holdsSame(inB, theirs.back()) ||
                   arrangementOf(b_[inB].values, a_[theirs.front()].values, b_.toleranceFor(inB));
        });
    });
}

std::string Descent::twinOfWeight(At x) const {
    const auto weight = b_.weightOf(x);
    if (!weight || hints_.weights == nullptr) return "";
    for (const auto& [name, twin] : hints_.weights->twins) {
        if (plainNameOf(name).ends_with(plainNameOf(b_[*weight].weight))) return twin;
    }
    return plainNameOf(b_[*weight].weight);
}

/// The first run's operation that stands where `x` does.
std::optional<At> Descent::counterpartOf(At x) const {
    const std::string weight = plainNameOf(twinOfWeight(x));
    std::optional<At> best;
    int most = 0;
    for (At y = 0; y < a_.size(); ++y) {
        const bool isFirst = std::ranges::count(ofA_, y) > 0;
        const bool isAlike = doSameWork(a_[y], b_[x]);
        if (!a_[y].isData || a_[y].name.empty() || (!isFirst && !isAlike)) continue;
        const auto ofY = a_.weightOf(y);
        const bool hasSameWeight = ofY && !weight.empty() && endOfName(weight) == endOfName(a_[*ofY].weight);
        const auto shared = std::ranges::count_if(b_.dataInputs(x), [&](At input) { return sharesOperand(input, y); });
        const bool hasSameSize = a_[y].values.values.size() == b_[x].values.values.size();
        const int score = (isAlike ? 3 : 0) + (isFirst ? 2 : 0) + (a_.isUnknownOnInput(y) ? 2 : 0) +
                          3 * static_cast<int>(shared) + (hasSameWeight ? 5 : 0) + (hasSameSize ? 1 : 0);
        if (score > most) std::tie(best, most) = std::pair(y, score);
    }
    return best;
}

/// For the ids of a prompt: the last place at which they were put together from others that agree, or else made.
Found Descent::madeAt(std::span<const At> frontier) const {
    const At x = std::ranges::max(
        frontier, {}, [&](At index) { return std::pair(!b_[index].inputs.empty(), b_[index].values.values.size()); });
    OperationCause found = causeAt(b_[x], "");
    // A library builds them as its caller asks, so the caller's line comes first.
    std::ranges::stable_partition(found.places, [](const SourcePlace& place) {
        return place.file.find("-packages/") == std::string::npos &&
               place.file.find("/transformers/") == std::string::npos;
    });
    if (!found.places.empty()) found.facts = fmt::format("It is made at {}.", describeLine(found.places[0]));
    found.part.clear();
    return found;
}

/// The operation that gave a weight its values, behind the copies and casts that put them there.
At Descent::originOf(At weight) const {
    static const std::vector<std::string> kHandsOn =
        splitList("to type view detach clone contiguous float half bfloat16 cuda cpu requires_grad");
    while (!b_[weight].inputs.empty()) {
        const Operation& made = b_[weight];
        const bool isCopy = made.name == "copy" && made.inputs.size() > 1 && !b_[made.inputs[1]].name.empty();
        const At input = isCopy ? made.inputs[1] : made.inputs.back();
        if ((!isCopy && std::ranges::count(kHandsOn, made.name) == 0) || b_[input].name.empty()) break;
        weight = input;
    }
    return weight;
}

Found Descent::inWeight(At x, std::optional<At> y) const {
    for (const At input : b_[x].inputs) {
        const auto weight = b_[input].isData || hints_.weights == nullptr ? std::nullopt : b_.weightBehind(input);
        const WeightDifference* difference = weight ? hints_.weights->find(b_[*weight].weight) : nullptr;
        const bool isTable = !b_[input].values.values.empty() && kindOf(b_[x]) != OperationKind::Product;
        if (difference == nullptr || difference->kind == WeightDifference::Kind::Rounded ||
            difference->kind == WeightDifference::Kind::Regrouped ||
            (isTable && ((b_.isKnown(input) && !initialises(b_[originOf(*weight)])) || *weight != input)))
            continue;
        // Another layout explains nothing if the product was given something else to begin with.
        if (!difference->isFault() && (!y || (doSameWork(a_[*y], b_[x]) && inOperands(x, *y)))) continue;
        const Operation& origin = b_[originOf(*weight)];
        OperationCause found =
            causeAt(origin, fmt::format("{} is given the same input, but the weight {} {}.", describeOperation(b_[x]),
                                        difference->name, describeHow(*difference)));
        found.part = b_[x].module;
        if (initialises(origin)) {
            found.cause = fmt::format("{} was never loaded, or was initialised again: it holds what {} gave it.",
                                      difference->name, describeOperation(origin));
            found.fix = "Check that the checkpoint's names match the model's, and load it with strict=True.";
            return found;
        }
        if (!origin.name.empty()) found.facts += fmt::format(" It was made by {}.", describeOperation(origin));
        found.fix = adviceOn(*difference);
        return found;
    }
    const auto own = b_.weightOf(x);
    const auto theirs = y && doSameWork(a_[*y], b_[x]) ? a_.weightOf(*y) : std::nullopt;
    const std::string twin = twinOfWeight(x);
    const bool isPlaced = own && hints_.weights != nullptr && hints_.weights->twins.contains(b_[*own].weight);
    if (!theirs || !isPlaced || plainNameOf(twin).ends_with(plainNameOf(a_[*theirs].weight)) || inOperands(x, *y))
        return std::nullopt;
    OperationCause found =
        causeAt(b_[x], fmt::format("{} is given the same input, but another weight.", describeOperation(b_[x])),
                fmt::format("It uses {}, which holds the values of the first run's {}, where the first run uses {}.",
                            b_[*own].weight, twin, a_[*theirs].weight),
                "Check which tensor is loaded under that name, and which module is called here.");
    // A module that is called in its right place was loaded wrongly.
    if (layerNumberIn(b_[*own].weight) == layerNumberIn(a_[*theirs].weight) &&
        layerNumberIn(twin) != layerNumberIn(a_[*theirs].weight)) {
        found.places.clear();
        found.fix = "Check which tensor is loaded under that name.";
    }
    addPlaces(found, b_[originOf(*own)]);
    return found;
}

OperationCause Descent::sideBySide(At x, std::optional<At> y) const {
    const Operation& own = b_[x];
    const std::vector<At> inputs = b_.dataInputs(x);
    std::string facts =
        own.isEarlier && own.inputs.empty() && !own.name.empty()
            ? fmt::format("It reads a value from an earlier step that the first run does not have, which {} stored.",
                          describeOperation(own))
            : fmt::format("The first result that the first run does not have is that of {}{}.", describeOperation(own),
                          inputs.empty() ? "" : ", whose input it has");
    if (y) facts += fmt::format(" At that point the first run computes {}.", describeOperation(a_[*y]));
    OperationCause found = causeAt(own, facts);
    const auto isProved = [&](At other) {
        return b_[other].isData && !b_[other].isEarlier && !b_.isUnknownOnInput(other) && b_[other].name == own.name &&
               !b_[other].places.empty() && b_[other].places[0] == own.places[0] && b_[other].places != own.places;
    };
    // A helper that works elsewhere in this layer is wrongly called here.
    if (own.places.size() > 1 && !b_[b_.size() - 1].places.empty() &&
        own.places[0].function != b_[b_.size() - 1].places[0].function && (!y || !doSameWork(a_[*y], own)) &&
        std::ranges::any_of(std::views::iota(At{0}, b_.size()), isProved)) {
        std::swap(found.places[0], found.places[1]);
        found.facts +=
            fmt::format(" That line gives a right result elsewhere in this step, and here it is called from {}.",
                        describeLine(found.places[0]));
    }
    return found;
}

std::optional<OperationCause> explainOperations(const OperationSlice& a, const OperationSlice& b,
                                                const OperationHints& hints) {
    if (b.operations.empty()) return std::nullopt;
    if (!b.operations[0].backend.empty())
        return a.operations.empty() ? std::nullopt : explainNodes(a, b, hints.tolerances);
    // The line that makes an input is worth giving without the other run's.
    if (a.operations.empty())
        return b.target == "input" ? explainOperations({.operations = {{}}}, b, hints) : std::nullopt;
    if (Found found = b.target == "choice" || explainNonFinite(a) ? std::nullopt : explainNonFinite(b)) {
        found->isNonFinite = true;
        return found;
    }
    return Descent(a, b, hints).explain();
}

}  // namespace genscope
