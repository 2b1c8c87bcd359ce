#pragma once

#include <functional>

#include "core/compare/stages.h"

/// Compares two models' weights by their fingerprints: by name where the names agree, and otherwise by value.
namespace genscope {

struct WeightDifference {
    enum class Kind : std::uint8_t {
        Rounded,  // by another dtype, or by a sound quantisation
        Coarse,   // quantised more coarsely than its neighbours
        Scaled,
        Shifted,
        Transposed,
        RowsPermuted,
        ColumnsPermuted,
        Misplaced,  // it holds the values of another tensor
        Swapped,    // and that one holds its values
        Regrouped,  // it is several tensors joined, or a piece of one
        Reshaped,
        Changed,
        Missing,  // from the second model
        Extra,
    };

    Kind kind;
    std::string name;  // in the second model, unless it is missing there
    std::string twin;  // in the first
    bool hasSameName = false;
    float error = 0;   // relative to its size
    float amount = 0;  // the factor, the shift, or the error of its neighbours
    std::string inA;   // its dtype and shape
    std::string inB;

    /// A converter may rightly transpose, permute, join or split a tensor that it also renames.
    bool isFault() const;
};

struct WeightComparison {
    std::vector<WeightDifference> differences;  // the faults first, and then the largest errors
    std::map<std::string, std::string> twins;   // from a tensor of the second model to the one that has its values
    float rounding = 0;                         // the usual error of those that are only rounded
    int64_t unread = 0;                         // tensors whose numbers are packed

    const WeightDifference* find(const std::string& name) const;
};

/// The true error between two tensors of one name and shape, where more than their fingerprints is at hand.
using ExactError = std::function<float(const WeightPrint& a, const WeightPrint& b)>;

WeightComparison compareWeights(std::span<const WeightPrint> a, std::span<const WeightPrint> b,
                                const ExactError& exactError = {});

/// The faulty tensor that lies nearest to a stage of the second model, or null if none can be behind it.
const WeightDifference* weightBehind(const WeightComparison& weights, const ModelInfo& model, const Stage& stage);

/// What follows the tensor's name in a sentence: "is transposed".
std::string describeHow(const WeightDifference& difference, const std::string& whose = "the first's");
std::string moduleOf(const WeightDifference& difference);
std::string adviceOn(const WeightDifference& difference);

/// The first number in a name, which is its layer's.
std::optional<int64_t> layerNumberIn(const std::string& name);
/// Without the wrappers that come and go between libraries, such as `model.` and `base_layer.`.
std::string plainNameOf(std::string_view name);

}  // namespace genscope
