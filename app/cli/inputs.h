#pragma once

#include "app/cli/commands.h"
#include "core/trace/reader.h"

namespace genscope::cli {

/// Throws `InputError` unless the inputs make sense together. This needs no model.
void requireSoundInputs(const RunArguments& arguments);

/// The segments to feed, with chat turns put through the model's template. They follow `history`.
std::vector<Segment> readInputs(const RunArguments& arguments, const ModelInfo& model,
                                std::span<const Segment> history = {});

/// Whether there is a --chat among them.
bool isChat(const RunArguments& arguments);

}  // namespace genscope::cli
