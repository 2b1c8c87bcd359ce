#include "core/engine/model/placement.h"

#include <algorithm>

#include <fmt/format.h>

#include "core/engine/device/cuda_support.h"
#include "core/io/config.h"
#include "core/io/options.h"

namespace genscope {
namespace {

constexpr int64_t kMaxDevices = 64;

/// Styles that differ only in how transformers moves activations share a split: here a module fetches what it needs.
const std::map<std::string, Split>& styles() {
    static const std::map<std::string, Split> known{
        {"colwise", Split::Columns},
        {"local_colwise", Split::Columns},
        {"colwise_gather_output", Split::ColumnsGathered},
        {"colwise_rep", Split::ColumnsGathered},
        {"rowwise", Split::Rows},
        {"local_rowwise", Split::Rows},
        {"rowwise_rep", Split::Rows},
        {"rowwise_split_input", Split::Rows},
        {"embedding_rowwise", Split::Rows},
        {"grouped_gemm", Split::Experts},
        {"moe_tp_experts", Split::Experts},
        {"ep_router", Split::None},
        {"gather", Split::None},
        {"replicate", Split::None},
        {"replicated_with_grad_allreduce", Split::None},
        {"sequence_parallel", Split::None},
    };
    return known;
}

Split splitNamed(const std::string& style, const std::string& pattern, const Path& source) {
    if (styles().contains(style)) return styles().at(style);
    std::vector<std::string> names;
    for (const auto& entry : styles()) names.push_back(entry.first);
    throw InputError(source, fmt::format("{} has the style \"{}\", which genscope cannot run. It runs {}", pattern,
                                         style, fmt::join(names, ", ")));
}

/// Removes the last dotted part of `name`, and returns it.
std::string_view takeLastPart(std::string_view& name) {
    const size_t dot = name.rfind('.');
    const std::string_view last = name.substr(dot + 1);
    name = dot == std::string_view::npos ? "" : name.substr(0, dot);
    return last;
}

bool endsWithPattern(std::string_view module, std::string_view pattern) {
    while (!pattern.empty()) {
        if (module.empty()) return false;
        const std::string_view wanted = takeLastPart(pattern);
        if (takeLastPart(module) != wanted && wanted != "*") return false;
    }
    return true;
}

std::vector<Device> chooseDevices(const LoadOptions& options) {
    std::vector<Device> devices;
    for (const std::string& name : options.devices) {
        const Device device = Device::parse(name);
        if (std::ranges::count(devices, device) > 0) throw InputError(name, "this device is named twice");
        devices.push_back(device);
    }
    return devices.empty() ? defaultDevices(options.tp) : devices;
}

}  // namespace

Placement::Placement(const LoadOptions& options) : shardCount_(options.tp) {
    if (shardCount_ < 1 || shardCount_ > kMaxDevices || std::ssize(options.devices) > kMaxDevices) {
        throw InputError(std::ssize(options.devices) > kMaxDevices ? option::kDevices : option::kShards,
                         fmt::format("a model takes 1 to {} devices", kMaxDevices));
    }
    devices_ = chooseDevices(options);
    if (std::ssize(devices_) % shardCount_ != 0) {
        throw InputError(option::kShards,
                         fmt::format("it needs a multiple of {} devices, and has {}", shardCount_, devices_.size()));
    }
    for (const auto& [pattern, style] : options.tpPlan) plan_[pattern] = splitNamed(style, pattern, option::kPlan);
}

Device Placement::host() const {
    const auto cpu = std::ranges::find(devices_, false, &Device::isCuda);
    return cpu == devices_.end() ? Device{} : *cpu;
}

Shards Placement::shardsOf(int64_t layer, int64_t layerCount) const {
    const int64_t stage = layer * (std::ssize(devices_) / shardCount_) / layerCount;
    return {devices_.begin() + stage * shardCount_, devices_.begin() + (stage + 1) * shardCount_};
}

Split Placement::splitOf(const std::string& module, Split usual) {
    if (plan_.empty()) return usual;
    size_t longest = 0;
    Split split = Split::None;
    for (const auto& [pattern, style] : plan_) {
        if (!endsWithPattern(module, pattern)) continue;
        used_.insert(pattern);
        if (pattern.size() > longest) split = style;
        longest = std::max(longest, pattern.size());
    }
    return split;
}

std::vector<std::string> Placement::unusedPatterns() const {
    std::vector<std::string> unused;
    for (const auto& [pattern, split] : plan_) {
        if (split != Split::None && !used_.contains(pattern)) unused.push_back(pattern);
    }
    return unused;
}

std::map<std::string, std::string> readPlan(const std::string& file) {
    auto plan = readPlanFile(file);
    for (const auto& [pattern, style] : plan) splitNamed(style, pattern, file);
    return plan;
}

std::vector<Range> deal(int64_t count, int64_t parts, int64_t unit) {
    std::vector<Range> ranges;
    ranges.reserve(parts);
    for (int64_t part = 0; part < parts; ++part) {
        ranges.push_back({count * part / parts * unit, count * (part + 1) / parts * unit});
    }
    return ranges;
}

}  // namespace genscope
