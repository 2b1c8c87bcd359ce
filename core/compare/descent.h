#pragma once

#include "core/compare/operations.h"

namespace genscope {

using At = Frontier::Index;
using Found = std::optional<OperationCause>;

bool doSameWork(const Operation& a, const Operation& b);

/// Tries each kind of cause in turn. The first run is `a`, which works. Throughout, `x` is the second's operation whose
/// result the first does not have, and `y` the first's that stands in its place.
class Descent {
public:
    Descent(const OperationSlice& a, const OperationSlice& b, const OperationHints& hints);

    Found explain() const;

private:
    struct Handover {
        At source;  // the second run's value
        At twin;    // the same in the first run
        At own;     // the operand that it becomes
        At theirs;  // and the first run's operand
    };

    bool isOwnLine(At index) const;
    bool holdsSame(At inB, At inA, FloatArray Operation::* array = &Operation::values) const;
    bool sharesOperand(At operand, At y) const;
    std::string twinOfWeight(At x) const;
    std::optional<At> counterpartOf(At x) const;
    Found madeAt(std::span<const At> frontier) const;
    At originOf(At weight) const;
    Found inWeight(At x, std::optional<At> y) const;
    OperationCause sideBySide(At x, std::optional<At> y) const;

    // What it reads beside the input: table_causes.cpp
    static At makerOf(const Frontier& run, At mask);
    Found inPositions() const;
    Found inKeys() const;
    Found inMask(At x) const;
    struct Rotation {
        At before;
        At after;
        Pairing pairing;
    };
    std::string describeFrequencies(At x) const;
    static std::optional<Rotation> rotationAt(const Frontier& run, At start);
    std::optional<size_t> wrongAloneOf(At x) const;
    Found inRotation(At x) const;
    std::string describeRouting() const;
    Found inTables(At x, std::optional<At> y) const;
    std::string describeSetting(double value, bool ofFirst) const;
    Found inArguments(At x, At y) const;
    OperationCause inPrecision(At x, At y) const;

    // What it is handed: operand_causes.cpp
    At culpritBehind(At operand) const;
    static std::optional<At> scalerBehind(const Frontier& run, At index);
    Found inScale(At x, At own, At theirs, float factor) const;
    std::optional<At> holderOf(At inB) const;
    Found inRowOrder(At x, At operand) const;
    Found inOrder(At x, At operand) const;
    Found inOtherOperand(At x, At y, At own, At theirs) const;
    std::string describeSkipped(At from, At to, At reader) const;
    Found inOperands(At x, At y) const;
    Found inResult(At x) const;
    Found inSharedCache(At x) const;
    Found inStream(At x) const;
    Found inSplit(At x, At y) const;
    void putCallerFirst(OperationCause& found, At value) const;
    Found inLaterProduct(At x, At y) const;
    bool liesWithin(At inA, At inB) const;
    OperationCause handedOver(At x, At y, Handover wrong) const;

    const OperationHints& hints_;
    Frontier a_;
    Frontier b_;
    std::vector<At> ofA_;
    bool isGivenStart_;                                       // as a number, by the caller of the second run's step
    std::set<std::pair<std::string, std::string>> linesOfA_;  // by their function and text
};

}  // namespace genscope
