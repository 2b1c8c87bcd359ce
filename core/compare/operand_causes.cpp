// Causes in which an operation is handed a multiple, a rearrangement or another of the right values.

#include <algorithm>
#include <cmath>
#include <ranges>

#include <fmt/format.h>

#include "core/compare/descent.h"
#include "core/compare/operation_words.h"

namespace genscope {
namespace {

/// The value from which the call that holds `reader` computed `operand`, or that one if it came from outside.
At entryTo(const Frontier& run, At reader, At operand) {
    const auto isInside = [&](const Operation& each) {
        const auto& places = run[reader].places;
        return places.size() > 1 && each.module == run[reader].module && std::ranges::count(each.places, places[1]) > 0;
    };
    while (isInside(run[operand]) && !run.dataInputs(operand).empty()) operand = run.dataInputs(operand)[0];
    return operand;
}

/// Its values, and those from before each rearrangement that has left none out.
std::vector<const FloatArray*> formsOf(const Frontier& run, At index) {
    std::vector<const FloatArray*> forms;
    const size_t count = run[index].values.values.size();
    while (count > 0 && run[index].values.values.size() == count) {
        forms.push_back(&run[index].values);
        if (run.movesBehind(index).size() == 1 || run.dataInputs(index).size() != 1) break;
        index = run.dataInputs(index)[0];
    }
    return forms;
}

}  // namespace

/// Of the moves behind an operand that is out of order, the one that is likeliest to have made it so.
At Descent::culpritBehind(At operand) const {
    const std::vector<At> moves = b_.movesBehind(operand);
    return std::ranges::max(moves, {}, [&](At index) {
        const Operation& move = b_[index];
        const bool isMove = kindOf(move) == OperationKind::Move || kindOf(move) == OperationKind::Scaling;
        const bool changesSize =
            !move.inputs.empty() && b_[move.inputs[0]].values.values.size() != move.values.values.size();
        const bool isOff = isMove && !b_.twinOf(index);
        const auto isSameBlock = [&](At inA) {
            return a_[inA].values.values.size() == move.values.values.size() && a_[inA].name == move.name &&
                   holdsSame(index, inA);
        };
        // What is joined out of order stays so, whatever is done to it next.
        const bool isJoinedWrongly = isOff && b_.dataInputs(index).size() > 1 &&
                                     std::ranges::any_of(std::views::iota(At{0}, a_.size()), isSameBlock);
        return std::tuple(isJoinedWrongly, isOff && isOwnLine(index), isOff && changesSize, isOff, isMove, index);
    });
}

/// The operation that first makes a multiple of what the other run has.
std::optional<At> Descent::scalerBehind(const Frontier& run, At index) {
    if (run.isMatched(index)) return std::nullopt;
    for (const At input : run.dataInputs(index)) {
        if (const auto earlier = scalerBehind(run, input)) return earlier;
    }
    return index;
}

Found Descent::inScale(At x, At own, At theirs, float factor) const {
    std::optional<At> inB = scalerBehind(b_, own);
    const std::optional<At> inA = scalerBehind(a_, theirs);
    if (Found found = inB ? inWeight(*inB, std::nullopt) : std::nullopt) return found;
    for (const At table : inB ? b_[*inB].inputs : std::vector<At>()) {
        if (b_[table].isData || !b_.isKnown(table) || b_[table].values.values.size() < 2) continue;
        // The table is itself a multiple of the first run's.
        if (const auto earlier = scalerBehind(b_, table); earlier && !b_[*earlier].name.empty()) inB = earlier;
    }
    const auto scaleOf = [](const Frontier& run, std::optional<At> index) {
        const std::vector<double> numbers = index ? numbersOf(run[*index]) : std::vector<double>();
        const bool isPlain = numbers.size() == 1 && kindOf(run[*index]) == OperationKind::Scaling;
        return !isPlain ? NAN : run[*index].name == "div" ? 1 / numbers[0] : numbers[0];
    };
    const double ownScale = scaleOf(b_, inB);
    const double theirScale = scaleOf(a_, inA);
    OperationCause found =
        causeAt(b_[inB.value_or(x)],
                fmt::format("{} is given {:.3g} times what the first run gives it.", describeOperation(b_[x]), factor));
    if (!std::isnan(ownScale) && !std::isnan(theirScale)) {
        found.cause = fmt::format("The second run scales it by {} in {}, where the first scales it by {}.",
                                  formatNumber(ownScale), describeOperation(b_[*inB]), formatNumber(theirScale));
    } else if (inB) {
        found.cause = fmt::format("That scale comes from {}.", describeOperation(b_[*inB]));
    } else if (inA) {
        found.cause =
            fmt::format("The second run lacks the scale{} that the first applies in {}.",
                        std::isnan(theirScale) ? "" : " of " + formatNumber(theirScale), describeOperation(a_[*inA]));
    }
    if (inA && !a_[*inA].places.empty()) found.inFirst = a_[*inA].places[0];
    return found;
}

/// The first run's last operation that has these values, in this order if there is one.
std::optional<At> Descent::holderOf(At inB) const {
    if (const auto twin = b_.twinOf(inB)) return twin;
    for (At inA = a_.size() - 1; inA >= 0; --inA) {
        if (holdsSame(inB, inA) || holdsSame(inB, inA, &Operation::context)) return inA;
    }
    return std::nullopt;
}

bool Descent::liesWithin(At inA, At inB) const {
    const std::array<const FloatArray*, 1> own{&b_[inB].values};
    return a_[inA].values.values.empty() ||
           distanceAmong(a_[inA].values, own, b_.toleranceFor(inB)) <= b_.toleranceFor(inB);
}

/// Where it is a weight's rows that put an operand out of order, and no move.
Found Descent::inRowOrder(At x, At operand) const {
    At root = b_.movesBehind(operand).back();
    // Attention hands the channels of its values on as they are.
    const bool isOfValues = kindOf(b_[root]) == OperationKind::Product && b_.dataInputs(root).size() == 2;
    if (isOfValues) root = b_.movesBehind(b_.dataInputs(root)[1]).back();
    const auto weight = hints_.weights != nullptr ? b_.weightOf(root) : std::nullopt;
    const WeightDifference* moved = weight ? hints_.weights->find(b_[*weight].weight) : nullptr;
    if (moved == nullptr || moved->kind == WeightDifference::Kind::Rounded) return std::nullopt;
    // The lines that put the queries in order would do so for the keys too.
    const bool isAtFault = isOfValues ? moved->kind == WeightDifference::Kind::RowsPermuted
                                      : kindOf(b_[x]) != OperationKind::Product && wrongAloneOf(x);
    if (!isAtFault) return std::nullopt;
    const Operation& origin = b_[originOf(*weight)];
    OperationCause found = causeAt(
        origin,
        fmt::format("{} is given values that the first run has too, but in other channels.", describeOperation(b_[x])),
        fmt::format("The rows of {}, which come from {}, are not in the order that it needs.", moved->name,
                    describeOperation(origin)));
    found.part = b_[root].module;
    return found;
}

Found Descent::inOrder(At x, At operand) const {
    const Operation& culprit = b_[culpritBehind(operand)];
    if (kindOf(culprit) != OperationKind::Move) return std::nullopt;
    if (kindOf(b_[x]) == OperationKind::Softmax && (culprit.name == "masked_fill" || culprit.name == "where")) {
        Found found = inMask(x);
        found->facts = "The scores agree, but other ones are masked. " + found->facts;
        return found;
    }
    if (Found found = inRowOrder(x, operand)) return found;
    OperationCause found = causeAt(
        culprit,
        fmt::format("{} is given values that the first run has too, but in other places.", describeOperation(b_[x])));
    if (culprit.name == "repeat" || culprit.name == "tile") {
        found.cause =
            describeOperation(culprit) + " tiles the heads as a whole, where the first run repeats each in turn.";
    } else {
        found.facts += fmt::format(" They are put there by {}", describeOperation(culprit));
        // A reshape moves nothing itself, but fixes the order that the axes have by then.
        const std::vector<At> moves = b_.movesBehind(operand);
        const auto turn = std::ranges::find_if(
            moves, [&](At move) { return b_[move].name == "transpose" || b_[move].name == "permute"; });
        if (turn != moves.end() && &b_[*turn] != &culprit && isOwnLine(*turn)) {
            found.facts += ", after " + describeOperation(b_[*turn]);
            addPlaces(found, b_[*turn]);
        }
        found.facts += ".";
    }
    return found;
}

/// The first run has the operand's values, but gives its own operation others.
Found Descent::inOtherOperand(At x, At y, At own, At theirs) const {
    const std::vector<At> sources = b_.movesBehind(own);
    const std::vector<At> moves = a_.movesBehind(theirs);
    const auto isDue = [&](At twin) {
        return std::ranges::count(moves, twin) > 0 || std::ranges::count(moves, a_.movesBehind(twin).back()) > 0;
    };
    const std::vector<const FloatArray*> forms = formsOf(b_, own);
    // One tensor may hold keys and values, of which only one kind is read here.
    const auto reachesOperand = [&](At source) {
        constexpr float kUnrelated = 0.999F;

        return forms.empty() || b_[source].values.values.empty() ||
               distanceAmong(b_[source].values, forms, b_.toleranceFor(source)) < kUnrelated;
    };
    bool isHeld = false;
    for (const At source : sources) {
        const std::optional<At> twin = holderOf(source);
        isHeld |= twin.has_value();
        // An operand may be joined from right pieces and wrong ones, as a cache is.
        if (!twin || isDue(*twin) || !reachesOperand(source)) continue;
        const auto isRight = [&](At move) { return holdsSame(source, move); };
        if (std::ranges::none_of(moves, isRight)) return handedOver(x, y, {source, *twin, own, theirs});
    }
    return isHeld ? inOrder(x, own) : std::nullopt;
}

void Descent::putCallerFirst(OperationCause& found, At value) const {
    // A wrong value is handed over in the innermost function that has seen it being made.
    std::vector<SourcePlace> scopes = b_[value].places;
    std::ranges::copy(b_[b_.size() - 1].places, std::back_inserter(scopes));
    const auto caller = std::ranges::find_if(found.places, [&](const SourcePlace& place) {
        return std::ranges::count(scopes, place.function, &SourcePlace::function) > 0;
    });
    if (caller != found.places.end()) std::rotate(found.places.begin(), caller, caller + 1);
}

/// For a value that comes from an earlier layer, and so is wrong only in being read.
Found Descent::inStream(At x) const {
    for (At reader = x + 1; reader < b_.size(); ++reader) {
        if (!b_.dependsOn(reader, x) || kindOf(b_[reader]) == OperationKind::Move) continue;
        OperationCause found = causeAt(b_[reader], fmt::format("{} reads a value that an earlier layer has left, which "
                                                               "is not the stream that the first run has there.",
                                                               describeOperation(b_[reader])));
        putCallerFirst(found, x);
        found.isInherited = true;
        return found;
    }
    return std::nullopt;
}

/// Where the second run ends with a value that the first goes on from, or goes on from the one that it ends with.
Found Descent::inResult(At x) const {
    const At last = a_.size() - 1;
    const std::vector<At> inputs = b_.dataInputs(x);
    if (inputs.empty() || !isFloating(b_[b_.size() - 1])) return std::nullopt;
    const auto isTheirs = [&](At move) { return b_.twinOf(move) == last; };
    if (kindOf(b_[x]) != OperationKind::Scaling && std::ranges::any_of(b_.movesBehind(inputs[0]), isTheirs)) {
        return causeAt(b_[x], fmt::format("The second run has the first's result, but goes on to apply {} to it.",
                                          describeOperation(b_[x])));
    }
    const auto twin = x == b_.size() - 1 && kindOf(b_[x]) == OperationKind::Move ? holderOf(x) : std::nullopt;
    if (!twin || !a_.dependsOn(a_.movesBehind(last).back(), *twin)) return std::nullopt;
    OperationCause found =
        causeAt(b_[x], fmt::format("It returns what the first run has as {}, and the first goes on to {}.",
                                   describeResult(a_, *twin), describeOperation(a_[a_.movesBehind(last).back()])));
    if (!a_[last].places.empty()) found.inFirst = a_[last].places[0];
    return found;
}

/// A buffer that each layer fills anew is harmless, unless a later step reads it.
Found Descent::inSharedCache(At x) const {
    for (At write = 0; write < x; ++write) {
        if (!b_[write].isOverwritten || !b_[write].isEarlier || !b_.dependsOn(x, write)) continue;
        At made = write;
        while (!b_[made].inputs.empty() && !b_[b_[made].inputs[0]].name.empty()) made = b_[made].inputs[0];
        OperationCause found = causeAt(
            b_[made],
            fmt::format(
                "{} reads what {} stored in an earlier step, but another layer has since written to the same place.",
                describeOperation(b_[x]), describeOperation(b_[write])),
            fmt::format("The layers share one cache, which comes from {}.", describeOperation(b_[made])),
            "Give each layer its own.");
        found.part.clear();
        addPlaces(found, b_[write]);
        return found;
    }
    return std::nullopt;
}

/// For an operand that is cut from a fused projection, and has pieces of the others in it.
Found Descent::inSplit(At x, At y) const {
    const std::vector<At> own = b_.dataInputs(x);
    if (own.empty() || hints_.weights == nullptr || b_.twinOf(own[0])) return std::nullopt;
    const std::vector<At> moves = b_.movesBehind(own[0]);
    const auto weight = kindOf(b_[moves.back()]) == OperationKind::Product ? b_.weightOf(moves.back()) : std::nullopt;
    const WeightDifference* fused = weight ? hints_.weights->find(b_[*weight].weight) : nullptr;
    const auto isWhole = [&](At theirs) {
        return a_[theirs].isData && holdsSame(own[0], theirs) &&
               a_[theirs].values.values.size() <= b_[own[0]].values.values.size();
    };
    if (fused == nullptr || fused->kind != WeightDifference::Kind::Regrouped || sharesOperand(own[0], y) ||
        std::ranges::any_of(std::views::iota(At{0}, a_.size()), isWhole) || moves.size() < 2)
        return std::nullopt;
    const Operation& origin = b_[originOf(*weight)];
    const Operation& cut = b_[culpritBehind(own[0])];
    OperationCause found = causeAt(
        origin, fmt::format("{} is given pieces of several of the first run's projections.", describeOperation(b_[x])),
        fmt::format("The rows of {} are not in the order in which its result is split, at {}.", fused->name,
                    describeOperation(cut)),
        "Join the weights in the order that the split takes them, or split as they are joined.");
    found.part = b_[moves.back()].module;
    addPlaces(found, cut);
    return found;
}

OperationCause Descent::handedOver(At x, At y, Handover wrong) const {
    // A weight of ones or a bias of zeros looks as if its operation had been left out.
    if (Found found = inWeight(b_.movesBehind(wrong.source).back(), std::nullopt)) return *found;

    std::string reader = describeOperation(b_[x]);
    // Zeros equal any other zeros, so their twin says nothing of where they came from.
    if (const auto& given = b_[wrong.own].values.values;
        !given.empty() && std::ranges::count(given, 0.0F) == std::ssize(given)) {
        const At maker = b_.movesBehind(wrong.own).back();
        return causeAt(b_[maker],
                       fmt::format("{} is given {}, which is all zeros, and the first run gives it {}.", reader,
                                   describeResult(b_, maker), describeResult(a_, a_.movesBehind(wrong.theirs).back())));
    }
    // A norm that is given the wrong stream computes, for a while, what the first run does in another norm.
    const At entry = entryTo(b_, x, wrong.source);
    const At due = entryTo(a_, y, wrong.theirs);
    if (const auto twin = holderOf(entry);
        twin && entry != wrong.source && a_.movesBehind(*twin).back() != a_.movesBehind(due).back() &&
        !b_[entry].isEarlier && (kindOf(b_[x]) != OperationKind::Product || b_.weightOf(x)) && !holdsSame(entry, due) &&
        !holdsSame(entry, due, &Operation::context)) {
        wrong = {entry, *twin, entry, due};
        reader = b_[x].module.empty() ? b_[x].places[0].function : b_[x].module;
    }
    const At made = a_.movesBehind(wrong.twin).back();
    // What was written in place also has behind it what the memory held before.
    At source = wrong.source;
    for (const At move : b_.movesBehind(wrong.source)) {
        if (holdsSame(move, wrong.twin) || holdsSame(move, made) || holdsSame(move, made, &Operation::context) ||
            liesWithin(made, move))
            source = move;
    }

    const std::vector<At> moves = a_.movesBehind(wrong.theirs);
    const auto later = std::ranges::find_if(moves | std::views::reverse, [&](At each) {
        return a_.movesBehind(each).size() == 1 && a_.dependsOn(each, made);
    });
    const At right = later == moves.rend() ? moves.back() : *later;
    OperationCause found =
        causeAt(b_[x], fmt::format("{} is given what the first run has as {}, and the first run gives it {}.", reader,
                                   describeResult(a_, made), describeResult(a_, right)));
    if (b_[source].isEarlier && !b_[x].isEarlier) {
        const std::vector<At> path = b_.movesBehind(wrong.own);
        const At stored = *std::ranges::find_if(
            path, [&](At each) { return each == source || (b_[each].isEarlier && b_.dependsOn(each, source)); });
        found.facts += " That value was kept from an earlier step.";
        found.places = b_[stored].places;
        addPlaces(found, b_[x]);
    }
    putCallerFirst(found, source);
    if (a_.dependsOn(right, made)) {
        found.cause = describeSkipped(made, right, y);
    } else if (const auto weight = b_.weightOf(source);
               weight && made != right && doSameWork(a_[y], b_[x]) && !a_.dependsOn(made, right)) {
        found.cause = fmt::format("Two operands are swapped, either here or where {} is loaded.", b_[*weight].weight);
        addPlaces(found, b_[originOf(*weight)]);
    }
    return found;
}

std::string Descent::describeSkipped(At from, At to, At reader) const {
    const std::vector<At> terms = a_.dataInputs(to);
    if (a_[to].name == "add" && terms.size() == 2) {
        for (size_t term = 0; term < 2; ++term) {
            if (a_.movesBehind(terms[term]).back() == from)
                return fmt::format("The second run reads the stream without {}, which the first has added to it.",
                                   describeResult(a_, terms[1 - term]));
        }
    }
    std::vector<At> between;

    for (At index = from + 1; index <= to; ++index) {
        if (a_.dependsOn(index, from) && (index == to || a_.dependsOn(to, index)) &&
            kindOf(a_[index]) != OperationKind::Move)
            between.push_back(index);
    }
    if (between.empty()) return fmt::format("The second run skips {}.", describeOperation(a_[to]));
    std::string module = a_[between[0]].module;
    for (const At index : between) {
        while (!module.empty() && !(a_[index].module + ".").starts_with(module + "."))
            module.resize(module.rfind('.') == std::string::npos ? 0 : module.rfind('.'));
    }
    const auto isInside = [&](At index) { return (a_[index].module + ".").starts_with(module + "."); };
    const bool isWhole = !module.empty() && !isInside(from) && !isInside(reader);
    return isWhole ? fmt::format("The second run skips {}, which the first runs in between.", module)
                   : fmt::format("The second run skips what the first does in between, starting with {}.",
                                 describeOperation(a_[between[0]]));
}

/// Where the first run does more before it gets to the same product.
Found Descent::inLaterProduct(At x, At y) const {
    for (At later = y + 1; later < a_.size() && kindOf(b_[x]) == OperationKind::Product; ++later) {
        if (doSameWork(a_[later], b_[x]) && a_.dependsOn(later, y))
            return a_[later].values.values.size() == b_[x].values.values.size() ? inOperands(x, later) : std::nullopt;
    }
    return std::nullopt;
}

Found Descent::inOperands(At x, At y) const {
    std::vector<At> own = b_.dataInputs(x);
    std::vector<At> theirs = a_.dataInputs(y);
    // A fused norm and one that is written out do different work, but start from the same value.
    if (!doSameWork(a_[y], b_[x]) && (own.size() != 1 || theirs.size() != 1 || sharesOperand(own[0], y)))
        return std::nullopt;
    // One run may repeat the heads of its keys and values, where the other broadcasts them.
    for (size_t place = 0; own.size() == theirs.size() && kindOf(b_[x]) == OperationKind::Product && place < own.size();
         ++place) {
        const std::vector<At> moves = a_.movesBehind(theirs[place]);
        const auto sized = std::ranges::find(moves, b_[own[place]].values.values.size(),
                                             [&](At move) { return a_[move].values.values.size(); });
        if (sized != moves.end()) theirs[place] = *sized;
    }
    const auto factorOf = [&](At inB, At inA) {
        const auto found = arrangementOf(b_[inB].values, a_[inA].values, b_.toleranceFor(inB));
        return found ? found->factor : NAN;
    };
    std::erase_if(own, [&](At inB) {
        const auto same = std::ranges::find_if(
            theirs, [&](At inA) { return std::abs(factorOf(inB, inA) - 1) <= b_.toleranceFor(inB); });
        if (same == theirs.end()) return b_[inB].values.values.empty();
        theirs.erase(same);
        return true;
    });
    for (const At inB : own) {
        for (const At inA : theirs) {
            // A program may scale before a product, or after it.
            const bool mayCancel = kindOf(b_[x]) == OperationKind::Product && !b_.weightOf(x);
            if (const float factor = factorOf(inB, inA); !std::isnan(factor) && !mayCancel)
                return inScale(x, inB, inA, factor);
        }
    }
    for (const At inB : own) {
        const auto inA = std::ranges::find_if(theirs, [&](At each) {
            // A slice holds as many positions of a value as any of its readers needs.
            const bool fits =
                a_[each].values.values.size() == b_[inB].values.values.size() ||
                (own.size() == 1 && theirs.size() == 1 && !holdsSame(inB, each) && !liesWithin(each, inB));
            return fits && std::isnan(factorOf(inB, each));
        });
        const bool isScaled = std::ranges::any_of(theirs, [&](At each) { return !std::isnan(factorOf(inB, each)); });
        if (inA == theirs.end() || isScaled) continue;
        if (Found found = inOtherOperand(x, y, inB, *inA)) return found;
    }
    return std::nullopt;
}

}  // namespace genscope
