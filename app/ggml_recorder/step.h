#pragma once

#include "app/ggml_recorder/capture.h"
#include "app/ggml_recorder/model_file.h"
#include "app/ggml_recorder/sequences.h"

/// The records of a trace, from what was read of a graph.
namespace genscope::ggml {

ModelInfo modelOf(const Graph& graph, const ModelFile& file);
/// The file's settings, and under `used.` those that the graph really has.
ModelContents contentsOf(const Graph& graph, const ModelFile& file);

/// The RoPE settings of the file that no node of the graph has.
std::vector<LostSetting> lostSettingsOf(const Graph& graph, const ModelFile& file);

/// The rows of the logits that are each run's last, for those runs that have any.
std::vector<int64_t> lastOutputsOf(const Fed& fed, std::span<const Sequences::Run> runs);

/// With each sequence's tokens together, as a server's step has them. It uses the memory of the `spare` layers
/// again, since allocating theirs would cost a small model a hundredth of its step.
StepRecord recordOf(const Graph& graph, void* scheduler, const ModelInfo& model, const Fed& fed, Sequences::Step step,
                    const StreamCapture& captured, std::vector<LayerRecord> spare);

}  // namespace genscope::ggml
