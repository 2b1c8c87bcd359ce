#include "core/compare/operations.h"

#include <algorithm>
#include <cmath>
#include <ranges>

#include <fmt/format.h>

#include "core/base/strings.h"
#include "core/compare/operation_words.h"

namespace genscope {
namespace {

using At = Frontier::Index;
using Found = std::optional<OperationCause>;

bool doSameWork(const Operation& a, const Operation& b) {
    const OperationKind kind = kindOf(a);
    return a.name == b.name ||
           (kind == kindOf(b) && (kind == OperationKind::Product || kind == OperationKind::Nonlinearity));
}

int precisionOf(const Operation& operation) {
    return operation.dtype == "bfloat16" ? 8 : operation.dtype == "float16" ? 11 : 24;
}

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

/// The first run is `a`, which works, and `x` is the second's operation whose result it does not have.
class Descent {
public:
    Descent(const OperationSlice& a, const OperationSlice& b, const OperationHints& hints)
        : hints_(hints),
          a_(a, b, hints.tolerances, hints.fedInA > hints.fedInB),
          b_(b, a, hints.tolerances, hints.fedInB > hints.fedInA),
          ofA_(a_.onInput()) {
        for (At index = 0; index < a_.size(); ++index) {
            if (!a_[index].places.empty())
                linesOfA_.emplace(a_[index].places[0].function, a_[index].places[0].statement);
        }
    }

    Found explain() const {
        const std::vector<At> frontier = b_.onInput();
        if (frontier.empty()) return std::nullopt;
        const At x = frontier[0];
        if (!b_[x].isData) return madeAt(frontier);
        if (hints_.masksDiffer) return inMask(x);
        const std::optional<At> y = counterpartOf(x);
        Found found = hints_.positionsDiffer ? inPositions() : std::nullopt;
        if (!found) found = inWeight(x, y);
        if (!found) found = inRotation(x);
        if (!found) found = inTables(x, y);
        if (!found && y) found = inOperands(x, *y);
        if (!found && y) found = inArguments(x, *y);
        if (!found) found = sideBySide(x, y);
        addPlaces(*found, b_[x]);
        if (!found->inFirst && y && !a_[*y].places.empty()) found->inFirst = a_[*y].places[0];
        return found;
    }

private:
    /// Code that both programs run is the less likely to be at fault.
    bool isOwnLine(At index) const {
        const auto& places = b_[index].places;
        return !places.empty() && !linesOfA_.contains({places[0].function, places[0].statement});
    }

    bool holdsSame(At inB, At inA, FloatArray Operation::* array = &Operation::values) const {
        const std::array<const FloatArray*, 1> theirs{&(a_[inA].*array)};
        return !b_[inB].values.values.empty() && !theirs[0]->values.empty() &&
               distanceAmong(b_[inB].values, theirs, b_.toleranceFor(inB)) <= b_.toleranceFor(inB);
    }

    bool sharesOperand(At operand, At y) const {
        const std::vector<At> own = b_.movesBehind(operand);
        return std::ranges::any_of(a_.dataInputs(y), [&](At input) {
            const std::vector<At> theirs = a_.movesBehind(input);
            return std::ranges::any_of(std::array{own.front(), own.back()}, [&](At inB) {
                return holdsSame(inB, theirs.front()) || holdsSame(inB, theirs.back()) ||
                       arrangementOf(b_[inB].values, a_[theirs.front()].values, b_.toleranceFor(inB));
            });
        });
    }

    std::string twinOfWeight(At x) const {
        const auto weight = b_.weightOf(x);
        if (!weight || hints_.weights == nullptr) return "";
        for (const auto& [name, twin] : hints_.weights->twins) {
            if (plainNameOf(name).ends_with(plainNameOf(b_[*weight].weight))) return twin;
        }
        return plainNameOf(b_[*weight].weight);
    }

    /// The first run's operation that stands where `x` does.
    std::optional<At> counterpartOf(At x) const {
        const std::string weight = plainNameOf(twinOfWeight(x));
        std::optional<At> best;
        int most = 0;
        for (At y = 0; y < a_.size(); ++y) {
            const bool isFirst = std::ranges::count(ofA_, y) > 0;
            const bool isAlike = doSameWork(a_[y], b_[x]);
            if (!a_[y].isData || a_[y].name.empty() || (!isFirst && !isAlike)) continue;
            const auto ofY = a_.weightOf(y);
            const bool hasSameWeight = ofY && !weight.empty() && endOfName(weight) == endOfName(a_[*ofY].weight);
            const auto shared =
                std::ranges::count_if(b_.dataInputs(x), [&](At input) { return sharesOperand(input, y); });
            const bool hasSameSize = a_[y].values.values.size() == b_[x].values.values.size();
            const int score = (isAlike ? 3 : 0) + (isFirst ? 2 : 0) + (a_.isUnknownOnInput(y) ? 2 : 0) +
                              3 * static_cast<int>(shared) + (hasSameWeight ? 5 : 0) + (hasSameSize ? 1 : 0);
            if (score > most) std::tie(best, most) = std::pair(y, score);
        }
        return best;
    }

    /// For the ids of a prompt: the last place at which they were put together from others that agree, or else made.
    Found madeAt(std::span<const At> frontier) const {
        const At x = std::ranges::max(frontier, {}, [&](At index) {
            return std::pair(!b_[index].inputs.empty(), b_[index].values.values.size());
        });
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

    /// Behind the casts and inversions that suit a mask to its use.
    static At makerOf(const Frontier& run, At mask) {
        while (!run[mask].inputs.empty() && !run[run[mask].inputs[0]].name.empty() &&
               (kindOf(run[mask]) == OperationKind::Move
                    ? run[mask].inputs.size() == 1 || run[mask].name == "where"
                    : run[mask].name == "invert" || run[mask].name == "logical_not"))
            mask = run[mask].inputs[0];
        return mask;
    }

    /// The step's first operation on the way to the table that encodes its positions.
    Found inPositions() const {
        for (At reader = 0; reader < b_.size(); ++reader) {
            if (!b_[reader].isData || b_[reader].isEarlier || b_[reader].name != "mul") continue;
            for (const At table : b_[reader].inputs) {
                if (b_[table].isData || b_[table].values.values.size() < 2 || b_[table].inputs.empty()) continue;
                const auto weight = b_.weightBehind(table);
                if (weight && b_[*weight].values.shape.size() < 2 &&
                    b_[*weight].values.values.size() == b_[table].values.values.size())
                    continue;
                for (At first = 0; first <= table; ++first) {
                    const Operation& made = b_[first];
                    const bool choosesRows = !isFloating(made) || std::ranges::any_of(made.inputs, [&](At input) {
                        return b_[input].values.values.size() > made.values.values.size();
                    });
                    if (made.isEarlier || made.places.empty() || !choosesRows ||
                        (first != table && !b_.dependsOn(table, first)))
                        continue;
                    OperationCause found =
                        causeAt(made, fmt::format("The positions come from {}.", describeOperation(made)));
                    found.part.clear();
                    return found;
                }
            }
        }
        return std::nullopt;
    }

    Found inMask(At x) const {
        const auto maskIn = [](const Frontier& run) -> std::optional<At> {
            for (At index = 0; index < run.size(); ++index) {
                if (kindOf(run[index]) != OperationKind::Softmax || !run[index].isData || run[index].isEarlier)
                    continue;
                for (At step = index; !run.dataInputs(step).empty() && kindOf(run[step]) != OperationKind::Product;
                     step = run.dataInputs(step)[0]) {
                    for (const At input : run[step].inputs) {
                        if (!run[input].isData && run[input].values.values.size() > 1) return makerOf(run, input);
                    }
                }
                return index;
            }
            return std::nullopt;
        };
        const At own = maskIn(b_).value_or(x);
        OperationCause found =
            causeAt(b_[own], b_[own].isData
                                 ? fmt::format("The scores are masked and normalised at {}.",
                                               describeLine(b_[own].places.empty() ? SourcePlace() : b_[own].places[0]))
                                 : fmt::format("The mask is made by {}.", describeOperation(b_[own])));
        found.part.clear();
        addPlaces(found, b_[x]);
        if (const auto theirs = maskIn(a_); theirs && !a_[*theirs].places.empty())
            found.inFirst = a_[*theirs].places[0];
        return found;
    }

    /// The operation that gave a weight its values, behind the copies and casts that put them there.
    At originOf(At weight) const {
        while (!b_[weight].inputs.empty()) {
            const std::string& name = b_[weight].name;
            const bool isCopy =
                name == "copy" && b_[weight].inputs.size() > 1 && !b_[b_[weight].inputs[1]].name.empty();
            if (!isCopy && name != "to" && name != "view" && name != "detach" && name != "clone" &&
                name != "contiguous" && name != "float" && name != "half" && name != "bfloat16")
                break;
            const At input = isCopy ? b_[weight].inputs[1] : b_[weight].inputs.back();
            if (b_[input].name.empty()) break;
            weight = input;
        }
        return weight;
    }

    Found inWeight(At x, std::optional<At> y) const {
        for (const At input : b_[x].inputs) {
            const auto weight = b_[input].isData || hints_.weights == nullptr ? std::nullopt : b_.weightBehind(input);
            const WeightDifference* difference = weight ? hints_.weights->find(b_[*weight].weight) : nullptr;
            const bool isTable = !b_[input].values.values.empty() && kindOf(b_[x]) != OperationKind::Product;
            if (difference == nullptr || difference->kind == WeightDifference::Kind::Rounded ||
                difference->kind == WeightDifference::Kind::Regrouped ||
                (isTable && (b_.isKnown(input) || *weight != input)))
                continue;
            // Another layout explains nothing if the product was given something else to begin with.
            if (!difference->isFault() && y && doSameWork(a_[*y], b_[x]) && inOperands(x, *y)) continue;
            const Operation& origin = b_[originOf(*weight)];
            OperationCause found =
                causeAt(origin, fmt::format("{} is given the same input, but the weight {} {}.",
                                            describeOperation(b_[x]), difference->name, describeHow(*difference)));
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
        OperationCause found = causeAt(
            b_[x], fmt::format("{} is given the same input, but another weight.", describeOperation(b_[x])),
            fmt::format("It uses {}, which holds the values of the first run's {}, where the first run uses {}.",
                        b_[*own].weight, twin, a_[*theirs].weight),
            "Check which tensor is loaded under that name, and which module is called here.");
        addPlaces(found, b_[originOf(*own)]);
        return found;
    }

    /// What was rotated, and how, by a run's rotary embedding if `start` is a part of that.
    static std::optional<std::pair<At, Pairing>> rotationAt(const Frontier& run, At start) {
        for (const At operand : run.dataInputs(start)) {
            for (const At before : run.movesBehind(operand)) {
                for (At after = start; after < run.size() && !run[before].values.values.empty(); ++after) {
                    if (after != start && !run.dependsOn(after, start)) continue;
                    if (kindOf(run[after]) == OperationKind::Product) break;
                    if (const auto pairing = rotationBetween(run[before].values, run[after].values, 0.01F))
                        return std::pair(before, *pairing);
                }
            }
        }
        return std::nullopt;
    }

    Found inRotation(At x) const {
        const auto own = rotationAt(b_, x);
        const auto nameOf = [](Pairing pairing) {
            return pairing == Pairing::Halves ? "half-split (each channel with the one half a head away)"
                                              : "interleaved (each channel with its neighbour)";
        };
        for (const At y : own ? ofA_ : std::vector<At>()) {
            const auto theirs = rotationAt(a_, y);
            const auto order = theirs
                                   ? arrangementOf(b_[own->first].values, a_[theirs->first].values, b_.toleranceFor(x))
                                   : std::nullopt;
            if (!order || order->isInterleaved == (own->second != theirs->second)) continue;
            OperationCause found = causeAt(
                b_[x],
                fmt::format("The projections agree, but they differ after the rotary embedding, from {} on.",
                            describeOperation(b_[x])),
                order->isInterleaved ? fmt::format("Both runs rotate {} pairs, but the second's query and key weights "
                                                   "are permuted for the other layout.",
                                                   nameOf(own->second))
                                     : fmt::format("The second run's rotary layout is {} and the first's is {}, but "
                                                   "the query and key weights are in the same order.",
                                                   nameOf(own->second), nameOf(theirs->second)),
                "Permute the rows of those weights to suit the code, or pair the channels as the weights need.");
            const At projection = b_.movesBehind(own->first).back();
            if (const auto weight = b_.weightOf(projection)) addPlaces(found, b_[originOf(*weight)]);
            if (!a_[y].places.empty()) found.inFirst = a_[y].places[0];
            return found;
        }
        return std::nullopt;
    }

    Found inTables(At x, std::optional<At> y) const {
        std::vector<At> own = b_.onTablesOf(std::array{x});
        std::vector<At> readers = ofA_;
        if (y) readers.push_back(*y);
        const std::vector<At> theirs = a_.onTablesOf(readers);
        if (own.empty()) return std::nullopt;
        // Two tables may well start from ranges of different lengths.
        std::ranges::stable_partition(own, [&](At index) { return !b_[index].inputs.empty(); });
        const std::string facts =
            fmt::format("{} is given the same input, but another table or constant.", describeOperation(b_[x]));
        for (const At made : own) {
            for (const At twin : theirs) {
                const bool isAlike = a_[twin].name == b_[made].name && (!b_[made].inputs.empty() || own.size() == 1);
                if (Found found = isAlike ? inArguments(made, twin) : std::nullopt) {
                    found->facts = facts + " " + found->facts;
                    found->part = b_[x].module;
                    return found;
                }
            }
        }
        if (theirs.empty() && !(y && doSameWork(a_[*y], b_[x]) && !inOperands(x, *y))) return std::nullopt;
        const Operation& made = b_[own[0]];
        OperationCause found = causeAt(
            made, facts + " " +
                      (made.name.empty() && !made.weight.empty()
                           ? fmt::format("It comes from {}, whose values the first run does not have.", made.weight)
                           : fmt::format("The first of its values that the first run does not have comes from {}.",
                                         describeOperation(made))));
        found.part = b_[x].module;
        if (!theirs.empty() && !a_[theirs.back()].places.empty()) found.inFirst = a_[theirs.back()].places[0];
        return found;
    }

    /// Of the moves behind an operand that is out of order, the one that is likeliest to have made it so.
    At culpritBehind(At operand) const {
        const std::vector<At> moves = b_.movesBehind(operand);
        return std::ranges::max(moves, {}, [&](At index) {
            const Operation& move = b_[index];
            const bool isMove = kindOf(move) == OperationKind::Move || kindOf(move) == OperationKind::Scaling;
            const bool changesSize =
                !move.inputs.empty() && b_[move.inputs[0]].values.values.size() != move.values.values.size();
            const bool isOff = isMove && !b_.twinOf(index);
            return std::tuple(isOff && isOwnLine(index), isOff && changesSize, isOff, isMove, index);
        });
    }

    /// The operation that first makes a multiple of what the other run has.
    static std::optional<At> scalerBehind(const Frontier& run, At index) {
        if (run.isMatched(index)) return std::nullopt;
        for (const At input : run.dataInputs(index)) {
            if (const auto earlier = scalerBehind(run, input)) return earlier;
        }
        return index;
    }

    Found inScale(At x, At own, At theirs, float factor) const {
        const std::optional<At> inB = scalerBehind(b_, own);
        const std::optional<At> inA = scalerBehind(a_, theirs);
        if (Found found = inB ? inWeight(*inB, std::nullopt) : std::nullopt) return found;
        const auto scaleOf = [](const Frontier& run, std::optional<At> index) {
            const std::vector<double> numbers = index ? numbersOf(run[*index]) : std::vector<double>();
            const bool isPlain = numbers.size() == 1 && kindOf(run[*index]) == OperationKind::Scaling;
            return !isPlain ? NAN : run[*index].name == "div" ? 1 / numbers[0] : numbers[0];
        };
        const double ownScale = scaleOf(b_, inB);
        const double theirScale = scaleOf(a_, inA);
        OperationCause found = causeAt(
            b_[inB.value_or(x)],
            fmt::format("{} is given {:.3g} times what the first run gives it.", describeOperation(b_[x]), factor));
        if (!std::isnan(ownScale) && !std::isnan(theirScale)) {
            found.cause = fmt::format("The second run scales it by {} in {}, where the first scales it by {}.",
                                      formatNumber(ownScale), describeOperation(b_[*inB]), formatNumber(theirScale));
        } else if (inB) {
            found.cause = fmt::format("That scale comes from {}.", describeOperation(b_[*inB]));
        } else if (inA) {
            found.cause = fmt::format("The second run lacks the scale{} that the first applies in {}.",
                                      std::isnan(theirScale) ? "" : " of " + formatNumber(theirScale),
                                      describeOperation(a_[*inA]));
        }
        if (inA && !a_[*inA].places.empty()) found.inFirst = a_[*inA].places[0];
        return found;
    }

    /// The first run's last operation that has these values, in this order if there is one.
    std::optional<At> holderOf(At inB) const {
        if (const auto twin = b_.twinOf(inB)) return twin;
        for (At inA = a_.size() - 1; inA >= 0; --inA) {
            if (holdsSame(inB, inA) || holdsSame(inB, inA, &Operation::context)) return inA;
        }
        return std::nullopt;
    }

    Found inOrder(At x, At operand) const {
        const Operation& culprit = b_[culpritBehind(operand)];
        if (kindOf(culprit) != OperationKind::Move) return std::nullopt;
        OperationCause found =
            causeAt(culprit, fmt::format("{} is given values that the first run has too, but in other places.",
                                         describeOperation(b_[x])));
        if (culprit.name == "repeat" || culprit.name == "tile") {
            found.cause =
                describeOperation(culprit) + " tiles the heads as a whole, where the first run repeats each in turn.";
        } else {
            found.facts += fmt::format(" They are put there by {}.", describeOperation(culprit));
        }
        return found;
    }

    /// The first run has the operand's values, but gives its own operation others.
    Found inOtherOperand(At x, At y, At own, At theirs) const {
        for (const At source : b_.movesBehind(own)) {
            const std::optional<At> twin = holderOf(source);
            if (!twin) continue;
            const std::vector<At> moves = a_.movesBehind(theirs);
            if (std::ranges::count(moves, *twin) > 0 || a_.movesBehind(*twin).back() == moves.back())
                return inOrder(x, own);
            const At made = a_.movesBehind(*twin).back();
            OperationCause found = causeAt(
                b_[x], fmt::format("{} is given what the first run has as {}, and the first run gives it {}.",
                                   describeOperation(b_[x]), describeResult(a_, made), describeResult(a_, theirs)));
            // The wrong value is handed over in the innermost function that has seen it being made.
            const Operation& maker = b_[b_.movesBehind(source).back()];
            std::vector<SourcePlace> scopes = maker.places;
            std::ranges::copy(b_[b_.size() - 1].places, std::back_inserter(scopes));
            const auto caller = std::ranges::find_if(found.places, [&](const SourcePlace& place) {
                return std::ranges::count(scopes, place.function, &SourcePlace::function) > 0;
            });
            if (caller != found.places.end()) std::rotate(found.places.begin(), caller, caller + 1);
            if (a_.dependsOn(moves.back(), made)) {
                found.cause = "The second run skips " + describeSkipped(made, moves.back(), y) + ".";
            } else if (const auto weight = b_.weightOf(b_.movesBehind(source).back())) {
                found.cause =
                    fmt::format("Two operands are swapped, either here or where {} is loaded.", b_[*weight].weight);
                addPlaces(found, b_[originOf(*weight)]);
            }
            return found;
        }
        return std::nullopt;
    }

    std::string describeSkipped(At from, At to, At reader) const {
        std::vector<At> between;
        for (At index = from + 1; index <= to; ++index) {
            if (a_.dependsOn(index, from) && (index == to || a_.dependsOn(to, index)) &&
                kindOf(a_[index]) != OperationKind::Move)
                between.push_back(index);
        }
        if (between.empty()) return describeOperation(a_[to]);
        std::string module = a_[between[0]].module;
        for (const At index : between) {
            while (!module.empty() && !(a_[index].module + ".").starts_with(module + "."))
                module.resize(module.rfind('.') == std::string::npos ? 0 : module.rfind('.'));
        }
        const auto isInside = [&](At index) { return (a_[index].module + ".").starts_with(module + "."); };
        const bool isWhole = !module.empty() && !isInside(from) && !isInside(reader);
        return isWhole ? module + ", which the first runs in between"
                       : "what the first does in between, starting with " + describeOperation(a_[between[0]]);
    }

    Found inOperands(At x, At y) const {
        std::vector<At> own = b_.dataInputs(x);
        std::vector<At> theirs = a_.dataInputs(y);
        // A fused norm and one that is written out do different work, but start from the same value.
        if (!doSameWork(a_[y], b_[x]) && (own.size() != 1 || theirs.size() != 1 || sharesOperand(own[0], y)))
            return std::nullopt;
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
                return a_[each].values.values.size() == b_[inB].values.values.size() && std::isnan(factorOf(inB, each));
            });
            const bool isScaled =
                std::ranges::any_of(theirs, [&](At each) { return !std::isnan(factorOf(inB, each)); });
            if (inA == theirs.end() || isScaled) continue;
            if (Found found = inOtherOperand(x, y, inB, *inA)) return found;
        }
        return std::nullopt;
    }

    std::string describeSetting(double value, bool ofFirst) const {
        const std::string name = hints_.settingWith ? hints_.settingWith(value, ofFirst) : "";
        return formatNumber(value) + (name.empty() ? "" : " (the " + name + " of its config)");
    }

    /// For two operations that are given the same tensors.
    Found inArguments(At x, At y) const {
        const Operation& own = b_[x];
        const Operation& theirs = a_[y];
        OperationCause found = causeAt(own, fmt::format("The runs part at {}.", describeOperation(own)));
        if (!theirs.places.empty()) found.inFirst = theirs.places[0];
        const std::vector<double> given = numbersOf(own);
        const std::vector<double> due = numbersOf(theirs);
        const auto [wrong, right] =
            std::ranges::mismatch(given, due, [](double p, double q) { return std::abs(p - q) <= 1e-6 * std::abs(q); });
        if (kindOf(own) == OperationKind::Nonlinearity && kindOf(theirs) == OperationKind::Nonlinearity &&
            own.name != theirs.name) {
            found.cause =
                fmt::format("The second run's activation is {}, where the first's is {}.", own.name, theirs.name);
            return found;
        }
        if (own.name != theirs.name) return std::nullopt;
        if (own.name == "multinomial") {
            found.cause = "Both runs draw from the same distribution, and only their random numbers differ.";
            found.fix = "Seed both just before they generate, or decode greedily.";
        } else if (given.size() == due.size() && wrong != given.end()) {
            found.cause = fmt::format("The second run gives it {}, where the first gives it {}.",
                                      describeSetting(*wrong, false), describeSetting(*right, true));
        } else if (!own.inputs.empty() && !theirs.inputs.empty() &&
                   precisionOf(b_[own.inputs[0]]) < precisionOf(a_[theirs.inputs[0]]) && !own.isData) {
            return inPrecision(x, y);
        } else {
            return std::nullopt;
        }
        return found;
    }

    OperationCause inPrecision(At x, At y) const {
        At rounded = b_[x].inputs[0];
        while (true) {
            const auto coarse = std::ranges::find(b_[rounded].inputs, precisionOf(b_[rounded]),
                                                  [&](At input) { return precisionOf(b_[input]); });
            if (coarse == b_[rounded].inputs.end() || b_[*coarse].name.empty()) break;
            rounded = *coarse;
        }
        const bool isAngle = b_[x].name == "cos" || b_[x].name == "sin" || b_[x].name == "polar";
        OperationCause found = causeAt(b_[rounded], fmt::format("The runs part at {}.", describeOperation(b_[x])),
                                       fmt::format("Its {} rounded to {} by {}, where the first run keeps {}.",
                                                   isAngle ? "angles are" : "operand is", b_[rounded].dtype,
                                                   describeOperation(b_[rounded]), a_[a_[y].inputs[0]].dtype),
                                       "Cast only the result.");
        found.isOfPrecision = true;
        if (!a_[y].places.empty()) found.inFirst = a_[y].places[0];
        return found;
    }

    OperationCause sideBySide(At x, std::optional<At> y) const {
        const Operation& own = b_[x];
        const std::vector<At> inputs = b_.dataInputs(x);
        std::string facts =
            own.isEarlier && own.inputs.empty() && !own.name.empty()
                ? fmt::format(
                      "It reads a value from an earlier step that the first run does not have, which {} stored.",
                      describeOperation(own))
                : fmt::format("The first result that the first run does not have is that of {}{}.",
                              describeOperation(own), inputs.empty() ? "" : ", whose input it has");
        if (y) facts += fmt::format(" At that point the first run computes {}.", describeOperation(a_[*y]));
        return causeAt(own, facts);
    }

    const OperationHints& hints_;
    Frontier a_;
    Frontier b_;
    std::vector<At> ofA_;
    std::set<std::pair<std::string, std::string>> linesOfA_;  // by their function and text
};

}  // namespace

std::optional<OperationCause> explainOperations(const OperationSlice& a, const OperationSlice& b,
                                                const OperationHints& hints) {
    if (b.operations.empty()) return std::nullopt;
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
