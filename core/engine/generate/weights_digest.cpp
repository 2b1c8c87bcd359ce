#include "core/engine/generate/weights_digest.h"

#include <algorithm>
#include <bit>
#include <cstring>

#include <fmt/format.h>

#include "kernels/cpu/threads.h"
#include "kernels/summaries.h"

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

constexpr int64_t kChunkValues = 8192;

/// A sum, so that it takes vector instructions. Any one changed value changes it, since the factors are odd.
template <typename Stored, typename Widen>
std::uint64_t sumOfChunk(std::string_view bytes, Widen widen) {
    static const std::vector<std::uint32_t> kFactors = [] {
        std::vector<std::uint32_t> factors(kChunkValues);
        for (int64_t at = 0; at < kChunkValues; ++at) factors[at] = kernels::hashIndex(at) | 1U;
        return factors;
    }();
    const std::uint32_t* factors = kFactors.data();
    std::uint64_t sum = 0;
    for (size_t at = 0; at < bytes.size() / sizeof(Stored); ++at) {
        Stored value{};
        std::memcpy(&value, bytes.data() + (at * sizeof(Stored)), sizeof(Stored));
        sum += std::uint64_t{std::bit_cast<std::uint32_t>(widen(value))} * factors[at];
    }
    return sum;
}

std::uint64_t sumOfChunk(DType dtype, std::string_view bytes) {
    switch (dtype) {
        case DType::Float64: return sumOfChunk<double>(bytes, [](double value) { return static_cast<float>(value); });
        case DType::BFloat16: return sumOfChunk<std::uint16_t>(bytes, [](auto bits) { return widenBFloat16(bits); });
        case DType::Float16: return sumOfChunk<std::uint16_t>(bytes, [](auto bits) { return widenFloat16(bits); });
        case DType::Float8E4M3: return sumOfChunk<std::uint8_t>(bytes, widenFloat8E4M3);
        case DType::Float8E5M2: return sumOfChunk<std::uint8_t>(bytes, widenFloat8E5M2);
        default: return sumOfChunk<float>(bytes, std::identity());
    }
}

std::uint64_t hashOfValues(const StoredTensor& tensor) {
    const Bytes bytes = tensor.bytes();
    const int64_t chunkBytes = kChunkValues * sizeOf(*tensor.dtype);
    std::vector<std::uint64_t> sums((std::ssize(bytes.view) + chunkBytes - 1) / chunkBytes);
    kernels::cpu::inParallel(std::ssize(sums), kChunkValues, [&](int64_t begin, int64_t end) {
        for (int64_t chunk = begin; chunk < end; ++chunk)
            sums[chunk] = sumOfChunk(*tensor.dtype, bytes.view.substr(chunk * chunkBytes, chunkBytes));
    });
    std::uint64_t hash = kBasis;
    for (const std::uint64_t sum : sums) hash = std::rotl(mixed(hash, sum), 29);
    return hash;
}

std::string overWeights(const Checkpoint& checkpoint, const Architecture& architecture,
                        const std::function<std::uint64_t(const StoredTensor&)>& ofValues) {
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
        byName[name.substr(prefixSize)] = ofValues(entry.second);
    }
    // Only some formats store a tied head.
    byName.try_emplace("lm_head.weight", byName[architecture.embedding + ".weight"]);
    std::uint64_t digest = kBasis;
    for (const auto& entry : byName) digest = mixed(digest, entry.second);
    return fmt::format("{:016x}", digest);
}

}  // namespace

std::string hashOfWeights(const Checkpoint& checkpoint, const Architecture& architecture, const Progress& progress) {
    return overWeights(checkpoint, architecture, [&](const StoredTensor& tensor) {
        report(progress, 1, 1);
        return hashOfValues(tensor);
    });
}

std::string digestOfWeights(const Checkpoint& checkpoint, const Architecture& architecture) {
    return overWeights(checkpoint, architecture, digestOfValues);
}

}  // namespace genscope
