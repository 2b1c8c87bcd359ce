#pragma once

#include <memory>

#include "core/engine/model/decoder.h"

namespace genscope {

/// A checkpoint on its devices. It never changes, so sessions can share it.
struct Model {
    ModelInfo info;
    LoadOptions options;  // with the defaults filled in
    std::unique_ptr<const Decoder> decoder;
    std::string stack;                  // the decoder's name among transformers' modules
    std::vector<std::string> prefixes;  // that a checkpoint may have in its place

    /// The name in transformers' outermost model of what an architecture, or a checkpoint, calls `module`.
    std::string pathOf(std::string_view module) const;
};

/// The layer table and the bytes on each device, found without reading a weight.
ModelInfo measureModel(const Checkpoint& checkpoint, const Architecture& architecture, const LoadOptions& options);

/// Refuses, with the figures, a model that will not fit.
Model placeModel(const Checkpoint& checkpoint, const Architecture& architecture, const LoadOptions& options,
                 const Progress& progress);

}  // namespace genscope
