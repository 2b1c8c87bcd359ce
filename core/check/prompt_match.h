#pragma once

#include "core/check/rule.h"

/// Holds what a sequence has been fed against what its request, or the loop that serves it, says it should hold.
namespace genscope {

/// The row of its request's prompt that a sequence answers, if that is known.
const Prompt* promptOf(const Evidence& seen, const FedSequence& sequence);

/// An adapter's "soft_prompt" or "prefix", if the step or its request has one.
const RequestAttachment* findAdapter(const Evidence& seen, const FedSequence& sequence, std::string_view kind);

/// The slots that an adapter fills before the first step.
int64_t prefixLength(const Evidence& seen, const FedSequence& sequence);

/// Whether the step feeds just the next part of its request's prompt.
bool feedsNextChunk(const Evidence& seen, const FedSequence& sequence);

/// Whether the cache and the steps that feed a prompt hold just that prompt.
Outcome againstPrompt(const Evidence& seen, const FedSequence& sequence);

/// Whether a beam or a draft goes on from its own history.
Outcome againstLoop(const Evidence& seen, const FedSequence& sequence);

}  // namespace genscope
