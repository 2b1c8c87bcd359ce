#pragma once

#include "core/engine/model/model.h"
#include "core/engine/text/tokenizer.h"

namespace genscope {

/// A model with its tokenizer. Without one it still runs on ids and embeddings.
struct LoadedModel : Model {
    std::optional<Tokenizer> tokenizer;
    std::string tokenizerProblem;
    Path folder;
    std::vector<FileWatch> weightFiles;

    /// Weights are used where they lie, so nothing that was computed from them is kept unless this passes afterwards.
    void requireUnchangedWeights() const;
};

/// `name` is a folder, a file in one, or a name in the local Hugging Face cache. Empty means the built-in model.
/// Hashing reads every weight once more, and only a trace has any use for it.
std::shared_ptr<const LoadedModel> loadModel(const std::string& name, const LoadOptions& options,
                                             const Progress& progress = {}, bool hashesWeights = true);

/// What `loadModel` would place where, without reading a weight.
ModelInfo inspectModel(const std::string& name, const LoadOptions& options);

/// Needs no other file of the model.
Tokenizer loadTokenizer(const std::string& name);

}  // namespace genscope
