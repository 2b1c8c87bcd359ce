#include "core/engine/generate/weights_digest.h"

#include <algorithm>
#include <bit>

#include <fmt/format.h>

namespace genscope {
namespace {

constexpr std::uint64_t kBasis = 0xCBF29CE484222325;

/// FNV-1a's step, on a whole word.
std::uint64_t mixed(std::uint64_t digest, std::uint64_t word) {
    return (digest ^ word) * 0x100000001B3;
}

/// Of 16 evenly spaced runs of 64 values, so that few pages are read.
std::uint64_t digestOfValues(const StoredTensor& tensor) {
    constexpr int64_t kRuns = 16;
    constexpr int64_t kRunLength = 64;
    const Bytes bytes = tensor.bytes();
    const int64_t size = sizeOf(*tensor.dtype);
    const int64_t count = std::ssize(bytes.view) / size;
    std::uint64_t digest = kBasis;
    for (int64_t run = 0; run < kRuns; ++run) {
        const int64_t first = count * run / kRuns;
        for (int64_t at = first; at < std::min(first + kRunLength, count); ++at)
            digest = mixed(digest, std::bit_cast<std::uint32_t>(readFloat(*tensor.dtype, &bytes.view[at * size])));
    }
    return digest;
}

}  // namespace

std::string digestOfWeights(const Checkpoint& checkpoint, const Architecture& architecture) {
    std::map<std::string, std::uint64_t> byName;
    for (const auto& entry : checkpoint.tensors) {
        const std::string& name = entry.first;
        const auto isPart = [&](const std::string& part) { return name.find(part) != std::string::npos; };
        const bool isWeight = !name.ends_with("inv_freq") && std::ranges::none_of(architecture.skipped, isPart);
        if (!isWeight || !entry.second.holdsFloats() || checkedCount(entry.second.shape).value_or(0) == 0) continue;
        size_t prefixSize = 0;
        for (const std::string& prefix : architecture.prefixes) {
            if (name.starts_with(prefix)) prefixSize = std::max(prefixSize, prefix.size());
        }
        byName[name.substr(prefixSize)] = digestOfValues(entry.second);
    }
    // Only some formats store a tied head.
    byName.try_emplace("lm_head.weight", byName[architecture.embedding + ".weight"]);
    std::uint64_t digest = kBasis;
    for (const auto& entry : byName) digest = mixed(digest, entry.second);
    return fmt::format("{:016x}", digest);
}

}  // namespace genscope
