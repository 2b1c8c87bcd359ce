// Causes that lie in a mask, a table of positions or a constant.

#include <algorithm>
#include <cmath>
#include <numeric>
#include <ranges>

#include <fmt/format.h>

#include "core/compare/descent.h"
#include "core/compare/operation_words.h"

namespace genscope {
namespace {

constexpr double kNear = 0.03;  // for a number that is worked out from rounded values

double toThreeDigits(double value) {
    const double unit = std::pow(10, std::floor(std::log10(std::abs(value))) - 2);
    return value == 0 ? 0 : std::round(value / unit) * unit;
}

int precisionOf(const Operation& operation) {
    return operation.dtype == "bfloat16" ? 8 : operation.dtype == "float16" ? 11 : 24;
}

}  // namespace

/// Behind the casts and inversions that suit a mask to its use.
At Descent::makerOf(const Frontier& run, At mask) {
    while (!run[mask].inputs.empty() && !run[run[mask].inputs[0]].name.empty() &&
           (kindOf(run[mask]) == OperationKind::Move ? run[mask].inputs.size() == 1 || run[mask].name == "where"
                                                     : run[mask].name == "invert" || run[mask].name == "logical_not"))
        mask = run[mask].inputs[0];
    return mask;
}

/// The step's first operation on the way to the table that encodes its positions.
Found Descent::inPositions() const {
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
                if (!hints_.attention.isGivenPositions) return found;
                const auto given = std::ranges::find_if(
                    made.inputs, [&](At input) { return !isFloating(b_[input]) && !b_[input].places.empty(); });
                if (given == made.inputs.end())
                    return isGivenStart_ ? OperationCause{"The step is given those positions by its caller."} : found;
                return OperationCause{
                    .facts = fmt::format("The positions come from {}.", describeOperation(b_[*given])),
                    .places = b_[*given].places};
            }
        }
    }
    return std::nullopt;
}

/// The step's last operation that joins or cuts the keys along their positions.
Found Descent::inKeys() const {
    for (At scores = 0; scores < b_.size(); ++scores) {
        const std::vector<At> operands = b_.dataInputs(scores);
        if (kindOf(b_[scores]) != OperationKind::Product || operands.size() != 2 || b_[scores].isEarlier) continue;
        const std::vector<At> moves = b_.movesBehind(operands[1]);
        const auto gathers = std::ranges::find_if(moves, [&](At move) {
            const std::vector<At> inputs = b_.dataInputs(move);
            const auto isOld = [&](At input) { return b_[input].isEarlier || b_[input].name.empty(); };
            return !b_[move].isEarlier && (inputs.size() > 1 || std::ranges::any_of(inputs, isOld));
        });
        if (gathers == moves.end()) break;
        OperationCause found =
            causeAt(b_[*gathers], fmt::format("The keys are gathered by {}.", describeOperation(b_[*gathers])));
        found.part.clear();
        addPlaces(found, b_[scores]);
        return found;
    }
    return std::nullopt;
}

Found Descent::inMask(At x) const {
    const auto maskIn = [](const Frontier& run) -> std::optional<At> {
        for (At index = 0; index < run.size(); ++index) {
            if (kindOf(run[index]) != OperationKind::Softmax || !run[index].isData || run[index].isEarlier) continue;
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
    const std::vector<At> behind =
        b_[own].isData && !b_.dataInputs(own).empty() ? b_.movesBehind(b_.dataInputs(own)[0]) : std::vector<At>();
    const bool isUnmasked = !behind.empty() && kindOf(b_[behind.back()]) == OperationKind::Product &&
                            std::ranges::none_of(behind, [&](At move) {
                                return b_[move].name == "masked_fill" || b_[move].name == "where";
                            });
    // One new token needs no mask, so then the keys that it is handed are at fault.
    if (Found found = isUnmasked && hints_.fedInB == 1 ? inKeys() : std::nullopt) return found;
    OperationCause found = causeAt(
        b_[own], b_[own].isData ? fmt::format("The scores are {} at {}.",
                                              isUnmasked ? "normalised without any mask" : "masked and normalised",
                                              describeLine(b_[own].places.empty() ? SourcePlace() : b_[own].places[0]))
                                : fmt::format("The mask is made by {}.", describeOperation(b_[own])));
    found.part.clear();
    addPlaces(found, b_[x]);
    if (const auto theirs = maskIn(a_); theirs && !a_[*theirs].places.empty()) found.inFirst = a_[*theirs].places[0];
    return found;
}

/// What was rotated, and how, by a run's rotary embedding if `start` is a part of that.
std::optional<Descent::Rotation> Descent::rotationAt(const Frontier& run, At start) {
    for (const At operand : run.dataInputs(start)) {
        for (const At before : run.movesBehind(operand)) {
            for (At after = start; after < run.size() && !run[before].values.values.empty(); ++after) {
                if (after != start && !run.dependsOn(after, start)) continue;
                if (kindOf(run[after]) == OperationKind::Product) break;
                if (const auto pairing = rotationBetween(run[before].values, run[after].values, 0.01F))
                    return Rotation{before, after, *pairing};
            }
        }
    }
    return std::nullopt;
}

/// Which operand of the scores that `x` leads to is wrong, if the other is right.
std::optional<size_t> Descent::wrongAloneOf(At x) const {
    for (At scores = x + 1; scores < b_.size(); ++scores) {
        const std::vector<At> operands = b_.dataInputs(scores);
        if (kindOf(b_[scores]) != OperationKind::Product || operands.size() != 2 || !b_.dependsOn(scores, x)) continue;
        const bool isFirstWrong = b_.isUnknownOnInput(operands[0]);
        return isFirstWrong == b_.isUnknownOnInput(operands[1]) ? std::nullopt
                                                                : std::optional<size_t>(isFirstWrong ? 0 : 1);
    }
    return std::nullopt;
}

Found Descent::inRotation(At x) const {
    const auto own = rotationAt(b_, x);
    const auto nameOf = [](Pairing pairing) {
        return pairing == Pairing::Halves ? "half-split (each channel with the one half a head away)"
                                          : "interleaved (each channel with its neighbour)";
    };
    for (const At y : own ? ofA_ : std::vector<At>()) {
        const auto theirs = rotationAt(a_, y);
        const auto order = theirs ? arrangementOf(b_[own->before].values, a_[theirs->before].values, b_.toleranceFor(x))
                                  : std::nullopt;
        if (!order || order->isInterleaved == (own->pairing != theirs->pairing)) continue;
        OperationCause found = causeAt(
            b_[x],
            fmt::format("The projections agree, but they differ after the rotary embedding, from {} on.",
                        describeOperation(b_[x])),
            order->isInterleaved ? fmt::format("Both runs rotate {} pairs, but the second's query and key weights "
                                               "are permuted for the other layout.",
                                               nameOf(own->pairing))
                                 : fmt::format("The second run's rotary layout is {} and the first's is {}, but "
                                               "the query and key weights are in the same order.",
                                               nameOf(own->pairing), nameOf(theirs->pairing)),
            "Permute the rows of those weights to suit the code, or pair the channels as the weights need.");
        const At projection = b_.movesBehind(own->before).back();
        if (const auto weight = b_.weightOf(projection)) {
            if (const auto alone = wrongAloneOf(x)) {
                constexpr std::array kOperands{"query", "key"};
                // The same code turns the other rightly.
                found.cause = fmt::format(
                    "The rows of the {} weights are not in the order that the second run's {} rotation needs. Those of "
                    "the {} weights are.",
                    kOperands.at(*alone), own->pairing == Pairing::Halves ? "half-split" : "interleaved",
                    kOperands.at(1 - *alone));
                found.fix = "Permute both alike.";
                found.places.clear();
            }
            addPlaces(found, b_[originOf(*weight)]);
        }
        if (!a_[y].places.empty()) found.inFirst = a_[y].places[0];
        return found;
    }
    return std::nullopt;
}

/// A table that was made before the recording began still shows in what it does. Empty if it shows nothing.
std::string Descent::describeFrequencies(At x) const {
    const auto frequencyIn = [](const Frontier& run, const Rotation& turn) {
        return frequencyBetween(run[turn.before].values, run[turn.after].values, turn.pairing);
    };

    const auto differ = [](double p, double q) { return std::abs(p / q - 1) > kNear; };
    const auto own = rotationAt(b_, x);
    const auto given = own ? frequencyIn(b_, *own) : std::nullopt;
    for (const At y : given ? ofA_ : std::vector<At>()) {
        const auto theirs = rotationAt(a_, y);
        const auto due = theirs ? frequencyIn(a_, *theirs) : std::nullopt;
        if (due && differ(given->base, due->base)) {
            return fmt::format("The second run's rotary base is {}, where the first's is {}.",
                               describeSetting(toThreeDigits(given->base), false),
                               describeSetting(toThreeDigits(due->base), true));
        }
        if (due && differ(given->position, due->position)) {
            return fmt::format(
                "The second run rotates a token as if it were at position {:.3g}, and the first as if at {:.3g}.",
                given->position, due->position);
        }
    }
    return "";
}

/// What the chosen experts' weights sum to depends on settings that ports often get wrong. Empty if it is the same.
std::string Descent::describeRouting() const {
    const auto sumIn = [](const Frontier& run) {
        std::optional<At> choice;
        double sum = NAN;
        for (At index = 0; index < run.size(); ++index) {
            const std::vector<float>& shares = run[index].values.values;
            if (!choice && run[index].name == "topk" && shares.size() > 1) choice = index;
            if (choice && isFloating(run[index]) && run.dependsOn(index, *choice) &&
                shares.size() == run[*choice].values.values.size())
                sum = std::reduce(shares.begin(), shares.end());
        }
        return sum;
    };
    const double own = sumIn(b_);
    const double theirs = sumIn(a_);
    const auto isOne = [](double sum) { return std::abs(sum - 1) < kNear; };
    if (!(std::abs(own / theirs - 1) > kNear)) return "";
    const bool isNormalised = isOne(own) != isOne(theirs) && std::min(own, theirs) < 1 - kNear;
    return fmt::format(
        " The routing weights of the chosen experts sum to {} in the second run, and to {} in the first{}.",
        describeSetting(toThreeDigits(own), false), describeSetting(toThreeDigits(theirs), true),
        !isNormalised ? ""
        : isOne(own)  ? ", so only the second normalises them"
                      : ", so only the first normalises them");
}

Found Descent::inTables(At x, std::optional<At> y) const {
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
    OperationCause found =
        causeAt(made, facts + " " +
                          (made.name.empty() && !made.weight.empty()
                               ? fmt::format("It comes from {}, whose values the first run does not have.", made.weight)
                               : fmt::format("The first of its values that the first run does not have comes from {}.",
                                             describeOperation(made))));
    found.part = b_[x].module;
    if (!theirs.empty() && !a_[theirs.back()].places.empty()) found.inFirst = a_[theirs.back()].places[0];
    return found;
}

std::string Descent::describeSetting(double value, bool ofFirst) const {
    const std::string name = hints_.settingWith ? hints_.settingWith(value, ofFirst) : "";
    return formatNumber(value) + (name.empty() ? "" : " (the " + name + " of its config)");
}

/// For two operations that are given the same tensors.
Found Descent::inArguments(At x, At y) const {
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
        found.cause = fmt::format("The second run's activation is {}, where the first's is {}.", own.name, theirs.name);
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

OperationCause Descent::inPrecision(At x, At y) const {
    At rounded = b_[x].inputs[0];
    while (true) {
        const auto coarse = std::ranges::find(b_[rounded].inputs, precisionOf(b_[rounded]),
                                              [&](At input) { return precisionOf(b_[input]); });
        if (coarse == b_[rounded].inputs.end() || b_[*coarse].name.empty()) break;
        rounded = *coarse;
    }
    const bool isAngle = b_[x].name == "cos" || b_[x].name == "sin" || b_[x].name == "polar";
    OperationCause found = causeAt(
        b_[rounded], fmt::format("The runs part at {}.", describeOperation(b_[x])),
        fmt::format("Its {} rounded to {} by {}, where the first run keeps {}.", isAngle ? "angles are" : "operand is",
                    b_[rounded].dtype, describeOperation(b_[rounded]), a_[a_[y].inputs[0]].dtype),
        "Cast only the result.");
    found.isOfPrecision = true;
    if (!a_[y].places.empty()) found.inFirst = a_[y].places[0];
    return found;
}

}  // namespace genscope
