#pragma once

#include "core/check/rule.h"
#include "core/compare/probes.h"

namespace genscope {

/// Reads the diagnosis of a step that diverges from the reference: the part at which it begins, and the fault that, put
/// into the reference, gives the same wrong result.
class CauseFinder {
public:
    /// The diagnosis must lie within the step.
    CauseFinder(Diagnosis diagnosis, const StepRecord& step, const ModelInfo& model, const Tolerance& tolerance);

    /// Further facts, and the cause and its fix where they show one. Nothing if the diagnosis does not tell.
    std::optional<Observation> causeIn(int64_t layer) const;

    /// How far the recurrent state that the layer left is from the reference's, if that is more than rounding though
    /// the layer's input agrees.
    std::optional<float> stateDistance() const;

    Observation causeOfState() const;
    Observation causeOfRotation(std::string facts) const;

    /// Gives the proof, if there is one, to the finding that it confirms. The last is the mismatch itself.
    void prove(std::vector<Finding>& findings) const;

private:
    bool reproduces(const Trial& trial) const;
    const Trial* provingTrial() const;
    std::optional<size_t> firstWrongPart() const;
    Observation causeInKeys(bool valuesDiffer) const;
    Observation causeInPart(size_t part) const;
    bool differs(std::string_view part) const;
    bool differs(size_t part) const;
    Distances distancesOf(size_t part) const;
    int64_t past() const { return step_.sequenceAt(diagnosis_.row, diagnosis_.index).past; }

    Diagnosis diagnosis_;
    const StepRecord& step_;
    const ModelInfo& model_;
    const Tolerance& tolerance_;
};

}  // namespace genscope
