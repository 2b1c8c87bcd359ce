#pragma once

#include <deque>

#include "app/ggml_recorder/capture.h"

/// The values of a graph's single nodes, which cost a stop each.
namespace genscope::ggml {

/// Fills `slice` with what each node of its layer gives for one token, as the graph runs.
void captureSlice(const Graph& graph, void* scheduler, int64_t token, Stops& stops, OperationSlice& slice);

/// A step's tensors, for the window.
struct Inside {
    StepItems items;
    std::deque<SavedTensor> tensors;

    /// It keeps those at the `paths`, and with `everything` as many others as there is room for.
    void capture(const Graph& graph, Stops& stops, std::span<const std::string> paths, bool everything);
};

std::string backendOf(void* scheduler, const Tensor* node);

}  // namespace genscope::ggml
