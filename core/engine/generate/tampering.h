#pragma once

#include "core/engine/generate/plan.h"
#include "core/engine/model/model.h"
#include "core/target/tampering.h"

/// Deliberate mistakes. They change a step's plan or its cache; no model, cache or kernel knows that they exist.
namespace genscope {

/// The step that is about to run.
struct PendingStep {
    StepPlan& plan;
    Cache& cache;
    const Sequence& sequence;
    const Model& model;
    Range stretch;  // of the padded sequence
    bool restarted;
    const IntArray& lastPositions;  // the caller's tensor, as the step before left it

    CacheLayout layout() const { return {cache.kind(), cache.length(), cache.capacity()}; }
};

void applyFault(const Fault& fault, PendingStep& pending);
/// Throws `InputError` if the step has no such row, slot or layer.
void applyEdit(const Edit& edit, PendingStep& pending);

}  // namespace genscope
