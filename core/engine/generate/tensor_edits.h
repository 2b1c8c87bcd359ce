#pragma once

#include "core/engine/generate/plan.h"
#include "core/engine/model/model.h"
#include "core/target/tampering.h"

namespace genscope {

/// Makes the edits of one step that change a tensor while the pass computes it.
class TensorEdits {
public:
    TensorEdits(const StepPlan& plan, const Model& model)
        : plan_(plan), model_(model), wasMade_(plan.tensorEdits.size()) {}

    /// A `Tap`.
    bool apply(const Shown& shown);
    /// After the pass. Throws `InputError` for an edit that met no tensor, or did not fit it.
    void requireAllMade() const;

private:
    bool isFor(const Edit& edit, const Shown& shown) const;
    void make(const Edit& edit, const Shown& shown) const;

    const StepPlan& plan_;
    const Model& model_;
    std::vector<bool> wasMade_;
    std::exception_ptr refusal_;  // thrown inside the pass, it would count as the model's own failure
};

}  // namespace genscope
