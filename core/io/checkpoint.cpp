#include "core/io/checkpoint.h"

#include <set>

#include <fmt/format.h>

#include "core/io/adapter.h"
#include "core/io/foreign_format.h"
#include "core/io/safetensors.h"
#include "core/io/torch_file.h"

namespace genscope {
namespace {

std::optional<Path> findByName(const Path& folder, std::string_view part) {
    std::error_code ignored;
    for (const auto& entry : std::filesystem::directory_iterator(folder, ignored)) {
        if (entry.path().filename().string().find(part) != std::string::npos) return entry.path();
    }
    return std::nullopt;
}

/// Says what a folder holds in the place of a checkpoint, if that can be told.
void refuseLookalikes(const Path& folder) {
    if (const auto gguf = findByName(folder, ".gguf")) {
        throw InputError(folder, "it holds no checkpoint. To use a GGUF file, name it, as in " + gguf->string());
    }
    if (isPresent(folder / "adapter_config.json")) {
        throw InputError(folder,
                         "it holds a PEFT adapter that is not a LoRA. Open its base model and give a soft prompt as "
                         "embeddings, or merge the adapter into the model first");
    }
}

StoredTensors readPickledWeights(const MappedFile& file) {
    StoredTensors tensors;
    if (looksLikeOldTorchFile(file.bytes())) {
        tensors = readOldTorchFile(file);
    } else if (ZipArchive::looksLikeOne(file.bytes())) {
        tensors = readTorchFile(ZipArchive(file, ZipArchive::Checksums::Skip));
    } else {
        refuseForeignFormat(file);
        throw InputError(file.path(), "not a file that torch.save wrote");
    }
    // A pickled tensor may be any view of its storage.
    for (auto& entry : tensors) entry.second = entry.second.packed();
    return tensors;
}

std::vector<Path> shardsIn(const Path& index) {
    const Config map = Config::read(index).child("weight_map");
    std::set<std::string> shards;
    for (const std::string& tensor : map.keys()) shards.insert(map.text(tensor));
    if (shards.empty()) throw InputError(index, "its weight_map is missing or empty");
    std::vector<Path> files;
    for (const std::string& shard : shards) {
        const Path& file = files.emplace_back(index.parent_path() / Path(shard).filename());
        if (!isPresent(file))
            throw InputError(file, fmt::format("this shard is missing, though {} lists it", index.filename().string()));
    }
    return files;
}

struct WeightFiles {
    std::vector<Path> paths;
    StoredTensors (*read)(const MappedFile&);
};

WeightFiles findWeights(const Path& folder) {
    // In the order in which transformers looks.
    for (const auto& [name, read] :
         {std::pair{"model.safetensors", &readSafetensors}, {"pytorch_model.bin", &readPickledWeights}}) {
        if (isPresent(folder / name)) return {{folder / name}, read};
        if (const Path index = (folder / name).concat(".index.json"); isPresent(index)) return {shardsIn(index), read};
    }
    refuseLookalikes(folder);
    if (const auto shard = findByName(folder, "-of-0")) {
        throw InputError(*shard, "it is a shard, but the .index.json that lists the shards is missing");
    }
    throw InputError(folder,
                     "it has no weights: neither model.safetensors nor pytorch_model.bin, nor an index of shards");
}

WeightFiles findAdapterWeights(const Path& folder) {
    if (isPresent(folder / "adapter_model.bin") && !isPresent(folder / "adapter_model.safetensors"))
        return {{folder / "adapter_model.bin"}, &readPickledWeights};
    return {{folder / "adapter_model.safetensors"}, &readSafetensors};
}

StoredTensors readAll(const WeightFiles& weights, std::vector<FileWatch>& watches) {
    StoredTensors tensors;
    for (const Path& path : weights.paths) {
        const MappedFile file(path);
        watches.push_back(file.watch());
        tensors.merge(weights.read(file));
    }
    return tensors;
}

/// True for ModelOpt's FP8. Any other quantisation is refused.
bool readQuantization(const Path& folder, const Config& config) {
    const Path separate = folder / "hf_quant_config.json";
    Config settings = isPresent(separate) ? Config::read(separate) : config.child("quantization_config");
    const std::string method = settings.text("quant_method", "modelopt");
    if (method != "modelopt") settings.refuse("quant_method", "ModelOpt's FP8");
    if (settings.has("quantization")) settings = settings.child("quantization");
    if (settings.keys().empty()) return false;
    if (settings.text("quant_algo") != "FP8") settings.refuse("quant_algo", "FP8");
    return true;
}

}  // namespace

Config Checkpoint::readConfig(const Path& folder) {
    if (const auto base = baseModelOf(folder)) return Config::read(*base / "config.json");
    if (!isPresent(folder / "config.json")) {
        refuseLookalikes(folder);
        throw InputError(folder, "not a model folder: it has no config.json");
    }
    return Config::read(folder / "config.json");
}

Checkpoint Checkpoint::open(const Path& folder, Config config) {
    const Path generation = folderWith(folder, "generation_config.json") / "generation_config.json";
    const bool isFp8 = readQuantization(baseModelOf(folder).value_or(folder), config);
    const auto settings = isPresent(generation) ? std::optional(Config::read(generation)) : std::nullopt;
    Checkpoint checkpoint{folder, std::move(config), settings, {}, isFp8};
    checkpoint.tensors = readWeights(folder, checkpoint.weightFiles);
    return checkpoint;
}

StoredTensors readWeights(const Path& folder, std::vector<FileWatch>& watches) {
    const std::optional<Path> base = baseModelOf(folder);
    StoredTensors tensors = readAll(findWeights(base.value_or(folder)), watches);
    if (base) mergeAdapter(folder, readAll(findAdapterWeights(folder), watches), tensors);
    return tensors;
}

bool isWeightsFileName(const std::string& name) {
    const bool isShard = name.find("-of-") != std::string::npos;
    return isShard || name.starts_with("model.") || name.starts_with("pytorch_model") ||
           name.starts_with("consolidated.") || name == "training_args.bin";
}

}  // namespace genscope
