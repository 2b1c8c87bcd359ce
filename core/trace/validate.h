#pragma once

#include "core/trace/records.h"

/// A trace comes from a stranger. These throw `std::runtime_error` unless a record's sizes and indices agree with one
/// another, so that rules and views can index it freely. Whether the step was *right* is for the rules to say.
namespace genscope {

void validate(const ModelInfo& model);
void validate(const Segment& segment);
void validate(const Request& request);
void validate(const Verdict& verdict);
void validate(const ReferenceGap& gap);
void validate(const ReferenceOutput& output);
void validate(const Rounding& rounding);
void validate(const Diagnosis& diagnosis);
void validate(const PinnedTensor& tensor);
void validate(const StepItem& item);
void validate(const StepItems& inside);
void validate(const SavedTensor& tensor);
void validate(const Note& note);
void validate(const ModelContents& contents);
void validate(const OperationSlice& slice);
void validate(const Testimony& told);
void validate(const StepOutline& outline);
void validate(const StepRecord& record, const ModelInfo& model);
/// Apart from the rest of a record, which a format 1 step must pass before it can be given any.
void validateSequences(const StepRecord& record);

}  // namespace genscope
