#include "core/engine/generate/loaded_model.h"

#include "core/base/log.h"
#include "core/base/mapped_file.h"
#include "core/engine/generate/weights_digest.h"
#include "core/engine/model/families/families.h"
#include "core/io/adapter.h"
#include "core/io/file_kind.h"
#include "core/io/model_folder.h"
#include "core/target/host.h"

namespace genscope {
namespace {

Path folderOf(const std::string& name) {
    if (isGguf(name)) return thisMachine()->modelFolder(name);
    return name.empty() ? demoModelFolder() : findModelFolder(name);
}

std::optional<Path> tokenizerFileIn(const Path& folder) {
    for (const char* name : {"tokenizer.json", "vocab.json"}) {
        if (Path file = folderWith(folder, name) / name; isPresent(file)) return file;
    }
    return std::nullopt;
}

Tokenizer tokenizerIn(const Path& folder) {
    if (const auto file = tokenizerFileIn(folder)) return Tokenizer(*file);
    if (isPresent(folder / "tokenizer.model")) {
        throw InputError(folder,
                         "its tokenizer is SentencePiece's tokenizer.model, which genscope does not read; load it in "
                         "transformers and call save_pretrained to get a tokenizer.json");
    }
    throw InputError(folder, "it has no tokenizer.json, so it cannot take text; give it token ids or embeddings");
}

/// Notes go into traces, which should name the file at fault and not where it lies.
std::string withoutFolder(const InputError& error, const Path& folder) {
    const std::string_view message = error.what();
    const std::string prefix = folder / "";
    return message.starts_with(prefix) ? std::string(message.substr(prefix.size())) : error.cause();
}

struct Source {
    Path given;
    Path folder;
    Config config;
    Architecture architecture;
    Checkpoint checkpoint;

    explicit Source(const std::string& name)
        : given(name),
          folder(folderOf(name)),
          config(Checkpoint::readConfig(folder)),
          architecture(readArchitecture(config)),
          checkpoint(Checkpoint::open(folder, config)) {}

    /// The built-in model has no path, so its traces go on wherever genscope is installed.
    void identify(ModelInfo& info) const {
        std::error_code ignored;
        const bool isBuiltIn = std::filesystem::equivalent(folder, demoModelFolder(), ignored);
        info.name = isBuiltIn ? "built-in demo" : modelNameOf(folder);
        info.path =
            isBuiltIn ? "" : std::filesystem::absolute(isGguf(given) ? given : folder).lexically_normal().string();
    }
};

}  // namespace

void LoadedModel::requireUnchangedWeights() const {
    for (const FileWatch& file : weightFiles) file.requireUnchanged();
}

std::shared_ptr<const LoadedModel> loadModel(const std::string& name, const LoadOptions& options,
                                             const Progress& progress, bool hashesWeights) {
    const Source source(name);
    auto model = std::make_shared<LoadedModel>(
        LoadedModel{placeModel(source.checkpoint, source.architecture, options, progress)});
    source.identify(model->info);
    model->info.weightsDigest = digestOfWeights(source.checkpoint, source.architecture);
    if (hashesWeights) model->info.weightsHash = hashOfWeights(source.checkpoint, source.architecture, progress);
    model->folder = std::filesystem::absolute(source.folder);
    model->weightFiles = source.checkpoint.weightFiles;
    model->requireUnchangedWeights();
    try {
        model->tokenizer = tokenizerIn(source.folder);
    } catch (const InputError& error) {
        model->tokenizerProblem = error.cause();
        if (tokenizerFileIn(source.folder)) {
            model->tokenizerProblem = "its tokenizer cannot be used: " + withoutFolder(error, source.folder);
            model->info.notes.push_back("It accepts only token ids, because " + model->tokenizerProblem);
        }
    }
    for (const std::string& note : model->info.notes) log::warn(model->info.name + ": " + note);
    return model;
}

ModelInfo inspectModel(const std::string& name, const LoadOptions& options) {
    const Source source(name);
    ModelInfo info = measureModel(source.checkpoint, source.architecture, options);
    source.identify(info);
    return info;
}

Tokenizer loadTokenizer(const std::string& name) {
    return tokenizerIn(folderOf(name));
}

}  // namespace genscope
