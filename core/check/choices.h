#pragma once

#include "core/check/rule.h"

/// A hand-written loop shows how it chooses only by what it feeds next, set beside what the model expected.
namespace genscope {

/// Whether it takes its tokens from the logits of another position than the last.
Outcome choosesElsewhere(const Evidence& seen, const FedSequence& sequence);

/// Whether it goes on after drafts that it has rejected.
Outcome keepsRejected(const Evidence& seen, const FedSequence& sequence);

/// Whether it is a beam search whose cache does not follow its beams.
Outcome leavesBeamsCache(const Evidence& seen, const FedSequence& sequence);

/// What a step does that is as often meant as not. It is listed beside the verdict, and is no finding.
std::vector<const char*> deliberateUsesIn(const Evidence& seen);

}  // namespace genscope
