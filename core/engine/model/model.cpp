#include "core/engine/model/model.h"

#include <fmt/format.h>

#include "core/base/strings.h"

namespace genscope {
namespace {

/// Most CPUs gain nothing by rounding to 16 bits, so only a GPU follows the checkpoint.
DType chooseDtype(const std::string& asked, const Config& config, const Placement& placement) {
    const auto arithmetic = [](const std::string& name) {
        const auto dtype = dtypeNamed(name);
        return dtype == DType::Float32 || dtype == DType::BFloat16 || dtype == DType::Float16 ? dtype : std::nullopt;
    };
    if (!asked.empty()) {
        if (const auto dtype = arithmetic(asked)) return *dtype;
        throw InputError(asked, "not a supported dtype; use float32, bfloat16 or float16");
    }
    if (!std::ranges::all_of(placement.devices(), &Device::isCuda)) return DType::Float32;
    const Config source = config.has("dtype") || config.has("torch_dtype") ? config : config.child("text_config");
    return arithmetic(source.text(source.either("dtype", "torch_dtype"))).value_or(DType::Float32);
}

std::vector<DeviceInfo> describeDevices(const Placement& placement) {
    std::vector<Device> devices = placement.devices();
    const Device host = placement.host();
    if (std::ranges::count(devices, host) == 0) devices.insert(devices.begin(), host);
    std::vector<DeviceInfo> described;
    for (const Device device : devices) {
        const bool simulated = !device.isCuda && device != host;
        described.push_back({device.name(), device.isCuda ? "GPU" : simulated ? "simulated" : "host", simulated});
    }
    return described;
}

void describePositions(const Architecture& architecture, ModelInfo& info) {
    info.positions = architecture.learnedPositions ? "learned" : "none";
    for (const LayerSpec& layer : architecture.layers) {
        for (const SublayerSpec& sublayer : layer.sublayers) {
            const auto* attention = std::get_if<AttentionSpec>(&sublayer.module);
            if (attention == nullptr || !attention->rope) continue;
            info.positions = "rotary";
            info.positionAxes = attention->rope->axes;
            info.context = std::max(info.context.value_or(0), attention->rope->stretchedContext);
        }
    }
}

std::vector<std::string> notesOn(const Checkpoint& checkpoint, const Weights& weights, const Placement& placement) {
    std::vector<std::string> notes;
    if (checkpoint.isFp8) {
        notes.emplace_back(
            "FP8 weights stay 8-bit. Activations and the cache are not quantised, so the checkpoint's "
            "input and KV scales go unused.");
    }
    if (const auto unused = weights.unusedNames(); !unused.empty()) {
        notes.push_back(fmt::format("config.json does not use {} in the checkpoint, such as {}.",
                                    countOf(std::ssize(unused), "tensor"), unused.front()));
    }
    if (const auto unused = placement.unusedPatterns(); !unused.empty()) {
        notes.push_back(fmt::format("The plan's {} matches no module that can be split.", fmt::join(unused, ", ")));
    }
    return notes;
}

/// A trial load that reads no weights.
struct Measurement {
    Placement placement;
    DType dtype;
    Weights weights;
    ModelInfo info;

    Measurement(const Checkpoint& checkpoint, const Architecture& architecture, const LoadOptions& options)
        : placement(options),
          dtype(chooseDtype(options.dtype, checkpoint.config, placement)),
          weights(checkpoint, architecture, dtype, Weights::Mode::Measure),
          info{.family = architecture.family,
               .dtype = nameOf(dtype),
               .width = architecture.width,
               .vocabulary = architecture.vocabulary,
               .context = architecture.context,
               .eosIds = architecture.eosIds,
               .devices = describeDevices(placement)} {
        const Decoder unloaded(architecture, weights, placement, dtype, info);
        describePositions(architecture, info);
        info.parameters = weights.parameters();
        info.notes = notesOn(checkpoint, weights, placement);
        // As in transformers, that file decides even if it names no such token.
        if (checkpoint.generationConfig) info.eosIds = checkpoint.generationConfig->integers("eos_token_id");
    }
};

void requireRoom(const Path& folder, const std::map<Device, int64_t>& needed) {
    std::vector<std::string> figures;
    bool fits = true;
    for (const auto& [device, bytes] : needed) {
        const int64_t available = availableMemory(device);
        fits = fits && bytes <= available;
        figures.push_back(fmt::format("{} of {}, where {} is free", formatBytes(bytes),
                                      device.isCuda ? device.name() : "main memory", formatBytes(available)));
    }
    if (fits) return;
    throw InputError(folder, fmt::format("the model will not fit: its weights need {}. Give it more GPUs, or a smaller "
                                         "dtype if it is stored in float32",
                                         fmt::join(figures, "; ")));
}

}  // namespace

std::string Model::pathOf(std::string_view module) const {
    size_t longest = 0;
    for (const std::string& prefix : prefixes) {
        if (module.starts_with(prefix)) longest = std::max(longest, prefix.size());
    }
    module.remove_prefix(longest);
    if (module.starts_with(kHeadModule)) return std::string(module);
    return module.empty() ? stack : stack + "." + std::string(module);
}

ModelInfo measureModel(const Checkpoint& checkpoint, const Architecture& architecture, const LoadOptions& options) {
    return Measurement(checkpoint, architecture, options).info;
}

Model placeModel(const Checkpoint& checkpoint, const Architecture& architecture, const LoadOptions& options,
                 const Progress& progress) {
    Measurement measured(checkpoint, architecture, options);
    requireRoom(checkpoint.folder, measured.weights.memoryNeeded());

    Model model{measured.info, options};
    model.options.dtype = nameOf(measured.dtype);
    model.options.devices.clear();
    for (const Device device : measured.placement.devices()) model.options.devices.push_back(device.name());

    Weights weights(checkpoint, architecture, measured.dtype, Weights::Mode::Load, [&](int64_t bytes) {
        report(progress, static_cast<double>(bytes), static_cast<double>(measured.weights.bytesRead()));
    });
    model.prefixes = architecture.prefixes;
    const std::string& first = model.prefixes.front();
    model.stack = architecture.stack.empty() ? first.substr(0, first.size() - 1) : architecture.stack;
    model.decoder = std::make_unique<Decoder>(architecture, weights, measured.placement, measured.dtype, model.info);
    model.info.embeddingNorm = model.decoder->usualEmbeddingNorm();
    return model;
}

}  // namespace genscope
