#include "core/io/adapter.h"

#include <cmath>
#include <mutex>
#include <regex>

#include <fmt/format.h>

#include "core/base/mapped_file.h"
#include "core/io/config.h"
#include "core/io/model_folder.h"

namespace genscope {
namespace {

constexpr const char* kAdapterConfig = "adapter_config.json";

/// A module's own alpha, where the adapter's pattern gives it one.
double alphaOf(const Config& settings, const std::string& module) {
    const Config pattern = settings.child("alpha_pattern");
    for (const std::string& key : pattern.keys()) {
        try {
            if (std::regex_match(module, std::regex(R"((.*\.)?()" + key + ")"))) return pattern.requiredNumber(key);
        } catch (const std::regex_error&) {
            pattern.reject(key, "it is not a regular expression");
        }
    }
    constexpr double kUsualAlpha = 8;
    return settings.number("lora_alpha", kUsualAlpha);
}

/// The base's name may lack the prefix that the model's has.
StoredTensors::iterator findWeight(StoredTensors& weights, const std::string& name) {
    const auto whole = weights.find(name);
    return whole != weights.end() ? whole : weights.find(name.substr(name.find('.') + 1));
}

struct Product {
    StoredTensor base;
    StoredTensor down;  // [rank, in]
    StoredTensor up;    // [out, rank]
    float scale;
    bool isTransposed;  // the base is [in, out]

    std::vector<float> merged() const {
        std::vector<float> values = base.toFloats();
        const std::vector<float> a = down.toFloats();
        const std::vector<float> b = up.toFloats();
        const int64_t rank = down.shape[0];
        const int64_t width = down.shape[1];
        std::vector<float> line(width);
        for (int64_t out = 0; out < up.shape[0]; ++out) {
            std::ranges::fill(line, 0.0F);
            for (int64_t inner = 0; inner < rank; ++inner) {
                const float share = scale * b[out * rank + inner];
                for (int64_t in = 0; in < width; ++in) line[in] += share * a[inner * width + in];
            }
            for (int64_t in = 0; in < width; ++in)
                values[isTransposed ? in * up.shape[0] + out : out * width + in] += line[in];
        }
        return values;
    }
};

StoredTensor lazily(const Product& product) {
    struct Kept {
        std::mutex lock;
        std::weak_ptr<const std::vector<float>> values;
    };
    const Shape& shape = product.base.shape;
    StoredTensor tensor{product.down.file, "float32", DType::Float32, shape, rowMajorStrides(shape)};
    tensor.bytes = [product, kept = std::make_shared<Kept>()] {
        const std::scoped_lock lock(kept->lock);
        auto values = kept->values.lock();
        if (!values) kept->values = values = std::make_shared<const std::vector<float>>(product.merged());
        return Bytes{{reinterpret_cast<const char*>(values->data()), values->size() * sizeof(float)}, values};
    };
    return tensor;
}

}  // namespace

std::optional<Path> baseModelOf(const Path& folder) {
    if (isPresent(folder / "config.json") || !isPresent(folder / kAdapterConfig)) return std::nullopt;
    const Config settings = Config::read(folder / kAdapterConfig);
    if (settings.text("peft_type") != "LORA") return std::nullopt;
    const std::string name = settings.text("base_model_name_or_path");
    for (const Path& place : {Path(name), folder / name, folder / ".." / name}) {
        try {
            Path base = findModelFolder(place);
            if (!name.empty() && isPresent(base / "config.json")) return base;
        } catch (const InputError&) {
            continue;  // the error below says more
        }
    }
    throw InputError(settings.file(),
                     fmt::format("its base model, {}, is neither a folder here nor in the local Hugging Face cache. "
                                 "Download it, or put its folder in base_model_name_or_path",
                                 settings.quote("base_model_name_or_path")));
}

Path folderWith(const Path& folder, const char* name) {
    return isPresent(folder / name) ? folder : baseModelOf(folder).value_or(folder);
}

void mergeAdapter(const Path& folder, const StoredTensors& adapter, StoredTensors& weights) {
    const Config settings = Config::read(folder / kAdapterConfig);
    for (const char* key : {"use_dora", "lora_bias"}) {
        if (settings.flag(key, false)) settings.refuse(key);
    }
    for (const char* key :
         {"layer_replication", "alora_invocation_tokens", "target_parameters", "trainable_token_indices"}) {
        if (settings.has(key)) settings.refuse(key);
    }
    static const std::regex kKey(R"((?:base_model\.model\.)?(.*?)(?:\.lora_(embedding_)?([AB])(?:\.weight)?)?)");
    // Whole tensors first, since a product may be added to one.
    for (const bool takesProducts : {false, true}) {
        for (const auto& [key, tensor] : adapter) {
            std::smatch parts;
            if (!std::regex_match(key, parts, kKey) || parts[3].matched != takesProducts || parts[3] == "B") continue;
            const std::string name = takesProducts
                                         ? parts.str(1) + ".weight"
                                         : std::regex_replace(parts.str(1), std::regex(R"(\.base_layer)"), "");
            const auto base = findWeight(weights, name);
            const bool isTied = name.starts_with("lm_head.") || name.find("embed_tokens") != std::string::npos ||
                                name.find("wte") != std::string::npos;
            if (isTied && !weights.contains("lm_head.weight"))
                throw Unsupported(tensor.file,
                                  "it changes an embedding table or a head that the base model ties to the other");
            if (base == weights.end())
                throw InputError(tensor.file, fmt::format("it adapts {}, which its base model does not have", name));
            if (!takesProducts) {
                base->second = tensor;
                continue;
            }
            std::string keyOfUp = key;
            keyOfUp[parts.position(3)] = 'B';
            const auto up = adapter.find(keyOfUp);
            if (up == adapter.end()) throw InputError(tensor.file, fmt::format("it has {}, but not {}", key, keyOfUp));
            const bool isTransposed = parts[2].matched || settings.flag("fan_in_fan_out", false);
            const Shape& down = tensor.shape;
            const Shape& out = up->second.shape;
            if (down.size() != 2 || out.size() != 2 || down[0] != out[1] || down[0] == 0 ||
                base->second.shape != (isTransposed ? Shape{down[1], out[0]} : Shape{out[0], down[1]})) {
                throw InputError(tensor.file,
                                 fmt::format("its matrices {} and {} do not fit {}, which is {}", formatShape(out),
                                             formatShape(down), name, formatShape(base->second.shape)));
            }
            if (sizeOf(base->second.dtype.value_or(DType::Int8)) == 1)
                throw Unsupported(tensor.file, "its base model is quantised, so the engine cannot merge it");
            const auto rank = static_cast<double>(down[0]);
            const double scale =
                alphaOf(settings, parts.str(1)) / (settings.flag("use_rslora", false) ? std::sqrt(rank) : rank);
            base->second = lazily({base->second, tensor, up->second, static_cast<float>(scale), isTransposed});
        }
    }
}

}  // namespace genscope
