#pragma once

#include "core/compare/frontier.h"
#include "core/compare/weights.h"

/// Says at which operation two runs part, and why if the values show it.
namespace genscope {

struct OperationCause {
    std::string facts;
    std::string cause;  // empty unless the values leave no other
    std::string fix;
    std::string part;
    std::vector<SourcePlace> places;     // in the second run, the likeliest first
    std::optional<SourcePlace> inFirst;  // the line that does the same work
    bool isNonFinite = false;
    bool isOfPrecision = false;
    bool isInherited = false;  // the wrong value was there before the layer began
};

/// How attention differs at the wrong position.
struct AttentionHints {
    bool masksDiffer = false;
    bool keysDiffer = false;  // in number, under the same causal mask
    bool positionsDiffer = false;
    bool isGivenPositions = false;  // the second model applies those that it has, and does not shift them
    int64_t start = 0;              // its step's first position
};

/// What the traces have shown already.
struct OperationHints {
    Tolerances tolerances;
    const WeightComparison* weights = nullptr;
    AttentionHints attention;
    int64_t fedInA = 0;
    int64_t fedInB = 0;
    /// The setting of the first run's configuration, or of the second's, that has this number. Empty if none has.
    std::function<std::string(double value, bool ofFirst)> settingWith;
};

/// Nothing if either slice is empty, or holds no operation that the other lacks.
std::optional<OperationCause> explainOperations(const OperationSlice& a, const OperationSlice& b,
                                                const OperationHints& hints);

/// The first operation that makes a NaN or an infinity of finite numbers. It needs no other run.
std::optional<OperationCause> explainNonFinite(const OperationSlice& slice);

/// "model.py:12, in Attention.forward"
std::string describeLine(const SourcePlace& place);

}  // namespace genscope
