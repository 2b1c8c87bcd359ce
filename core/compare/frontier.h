#pragma once

#include <set>

#include "core/compare/values.h"

namespace genscope {

/// What an operation does, whichever of torch's names it goes by.
enum class OperationKind : std::uint8_t {
    Move,  // it only copies, casts or rearranges
    Scaling,
    Product,
    Softmax,
    Nonlinearity,
    Other,
};

OperationKind kindOf(const Operation& operation);
bool isFloating(const Operation& operation);

struct Tolerances {
    float data = 0;
    float tables = 0;  // which no earlier rounding reaches
};

/// One run's operations, with which of their results the other run has too.
///
/// A value that only one run has is harmless if the two come together again after it. So the search goes back from the
/// wrong value, and stops at each one that both have. The **frontier** is the operations that read only such values.
class Frontier {
public:
    using Index = int64_t;

    /// With `isWider`, this run computes positions that the other has in its cache.
    Frontier(const OperationSlice& own, const OperationSlice& other, Tolerances tolerances, bool isWider);

    const Operation& operator[](Index index) const { return own_[index]; }
    Index size() const { return std::ssize(own_); }
    float toleranceFor(Index index) const;

    /// Whether the other run has its numbers somewhere. One without numbers counts as such.
    bool isMatched(Index index) const { return distanceOf(index) <= toleranceFor(index); }
    /// The same, or it only moves or scales such numbers.
    bool isKnown(Index index) const;
    /// The other run's last operation with just this result.
    std::optional<Index> twinOf(Index index) const;

    /// Of those that work on the input, the likeliest first.
    std::vector<Index> onInput() const;
    /// Of the tables and masks that these operations read, in order.
    std::vector<Index> onTablesOf(std::span<const Index> readers) const;
    bool isUnknownOnInput(Index index) const { return cone_.contains(index); }

    std::vector<Index> dataInputs(Index index) const;
    /// It and all that it was moved or scaled from, the latest first.
    std::vector<Index> movesBehind(Index index) const;
    bool dependsOn(Index later, Index earlier) const;
    /// The named weight or buffer that it is, or that it was made from without the input.
    std::optional<Index> weightBehind(Index index) const;
    std::optional<Index> weightOf(Index reader) const;

private:
    float distanceOf(Index index) const;
    bool isCopy(Index index) const;
    std::set<Index> unknownBehind(std::vector<Index> waiting, bool isData) const;

    const std::vector<Operation>& own_;
    const std::vector<Operation>& other_;
    Tolerances tolerances_;
    bool isWider_;
    bool isChoice_;
    std::array<std::vector<const FloatArray*>, 2> candidates_;  // the other's tables, and its data
    std::set<Index> sums_;                                      // the residual stream's, up to the wrong value
    std::set<Index> cone_;
    mutable std::map<Index, float> distances_;
    mutable std::map<Index, bool> known_;
};

}  // namespace genscope
