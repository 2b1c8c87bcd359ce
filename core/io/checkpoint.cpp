#include "core/io/checkpoint.h"

#include <set>

#include <fmt/format.h>

#include "core/io/safetensors.h"

namespace genscope {
namespace {

constexpr const char* kSingleFile = "model.safetensors";
constexpr const char* kIndexFile = "model.safetensors.index.json";

std::optional<Path> findByExtension(const Path& folder, std::string_view extension) {
    std::error_code ignored;
    for (const auto& entry : std::filesystem::directory_iterator(folder, ignored)) {
        if (entry.path().extension() == extension) return entry.path();
    }
    return std::nullopt;
}

void refuseGguf(const Path& folder) {
    if (const auto gguf = findByExtension(folder, ".gguf")) {
        throw InputError(*gguf, "GGUF files are not supported; use the model's safetensors checkpoint");
    }
}

StoredTensors readShards(const Path& index) {
    const Config map = Config::read(index).child("weight_map");
    std::set<std::string> shards;
    for (const std::string& tensor : map.keys()) shards.insert(map.text(tensor));
    if (shards.empty()) throw InputError(index, "its weight_map is missing or empty");
    StoredTensors tensors;
    for (const std::string& shard : shards) {
        const Path file = index.parent_path() / Path(shard).filename();
        if (!isPresent(file))
            throw InputError(file, fmt::format("this shard is missing, though {} lists it", kIndexFile));
        tensors.merge(readSafetensors(MappedFile(file)));
    }
    return tensors;
}

StoredTensors readWeights(const Path& folder) {
    if (isPresent(folder / kSingleFile)) return readSafetensors(MappedFile(folder / kSingleFile));
    if (isPresent(folder / kIndexFile)) return readShards(folder / kIndexFile);
    if (isPresent(folder / "pytorch_model.bin") || isPresent(folder / "pytorch_model.bin.index.json")) {
        throw InputError(folder,
                         "its weights are in pytorch_model.bin, which is not supported; load the model in "
                         "transformers and call save_pretrained to get safetensors");
    }
    refuseGguf(folder);
    throw InputError(folder, fmt::format("it has neither {} nor {}", kSingleFile, kIndexFile));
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
    if (!isPresent(folder / "config.json")) {
        refuseGguf(folder);
        throw InputError(folder, "not a model folder: it has no config.json");
    }
    return Config::read(folder / "config.json");
}

Checkpoint Checkpoint::open(const Path& folder, Config config) {
    const Path generation = folder / "generation_config.json";
    const bool isFp8 = readQuantization(folder, config);
    return {folder, std::move(config), isPresent(generation) ? Config::read(generation) : Config(), readWeights(folder),
            isFp8};
}

bool isWeightsFileName(const std::string& name) {
    const bool isShard = name.find("-of-") != std::string::npos;
    return isShard || name.starts_with("model.") || name.starts_with("pytorch_model") ||
           name.starts_with("consolidated.") || name == "training_args.bin";
}

}  // namespace genscope
