#pragma once

#include <optional>
#include <string>
#include <vector>

#include "core/base/mapped_file.h"
#include "core/io/config.h"
#include "core/io/stored_tensor.h"

namespace genscope {

/// A Hugging Face model folder. The weights are mapped, not read.
struct Checkpoint {
    Path folder;
    Config config;
    std::optional<Config> generationConfig;
    StoredTensors tensors;
    bool isFp8 = false;
    std::vector<FileWatch> weightFiles;

    /// The config alone, so that a family that cannot run is refused before anything is said about its weights.
    static Config readConfig(const Path& folder);
    static Checkpoint open(const Path& folder, Config config);
};

/// Those of a model's folder, however they are quantised, or of a LoRA's with its base.
StoredTensors readWeights(const Path& folder, std::vector<FileWatch>& watches);

/// Whether this is the name of a checkpoint's weights, and not of some other tensors that lie in its folder.
bool isWeightsFileName(const std::string& name);

}  // namespace genscope
