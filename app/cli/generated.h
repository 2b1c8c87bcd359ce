#pragma once

#include "app/cli/commands.h"
#include "app/cli/output.h"
#include "app/cli/tensor_files.h"

namespace genscope::cli {

/// What the steps of a run chose, row by row, and how the run hands that over.
class Generated {
public:
    Generated(const RunArguments& arguments, int64_t vocabulary)
        : logitsFile_(arguments.logits), tensors_(arguments), vocabulary_(vocabulary) {}

    TensorFiles& tensors() { return tensors_; }

    bool keepsLogits() const { return logitsFile_.has_value(); }
    const Rows& rows() const { return ids_; }
    /// `logits` is [rows, vocabulary], and is read only if they are kept.
    void add(const StepOutline& step, std::span<const float> logits);

    /// Takes steps until `step` returns false, or Ctrl-C. If a later one throws, for a full disk say, what was
    /// generated until then is still handed over, and `finish` throws.
    void takeSteps(const std::function<bool()>& step);
    /// In order: with no such failure, and no Ctrl-C.
    bool hasEnded() const;
    /// Prints the rows and the findings, writes the logits, and gives the exit status.
    int finish(Verdict verdict, const PieceOf& pieceOf, bool json);

private:
    FloatArray takeLogits();

    std::optional<std::string> logitsFile_;
    TensorFiles tensors_;
    int64_t vocabulary_;
    Rows ids_;
    std::vector<std::vector<float>> logits_;
    std::optional<int64_t> lastStep_;
    std::exception_ptr failure_;
};

}  // namespace genscope::cli
