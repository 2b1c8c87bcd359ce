#include "core/io/weight_prints.h"

#include <algorithm>
#include <cmath>
#include <cstring>
#include <numeric>

#include <sys/mman.h>
#include <unistd.h>

#include "core/base/widen.h"

namespace genscope {
namespace {

constexpr int64_t kValuesAtOnce = 1 << 20;
constexpr int64_t kGroup = 32;
constexpr int64_t kGrainValues = 4 * kGroup;

/// Reads a tensor from front to back, and gives the memory of what it has passed back to the system.
class TensorStream {
public:
    TensorStream(const StoredTensor& tensor, float scale)
        : bytes_(tensor.packed().bytes()), dtype_(*tensor.dtype), scale_(scale) {}
    ~TensorStream() { passTo(std::ssize(bytes_.view) / sizeOf(dtype_)); }
    TensorStream(const TensorStream&) = delete;
    TensorStream& operator=(const TensorStream&) = delete;

    std::string_view bytesOf(Range values) const {
        return bytes_.view.substr(values.begin * sizeOf(dtype_), values.size() * sizeOf(dtype_));
    }

    std::span<const float> read(Range values) {
        const char* first = bytesOf(values).data();
        const int64_t size = sizeOf(dtype_);
        buffer_.resize(values.size());
        for (int64_t index = 0; index < values.size() && dtype_ == DType::BFloat16; ++index) {
            std::uint16_t bits = 0;
            std::memcpy(&bits, first + 2 * index, 2);
            buffer_[index] = widenBFloat16(bits);
        }
        if (dtype_ == DType::Float32) std::memcpy(buffer_.data(), first, values.size() * size);
        for (int64_t index = 0; index < values.size() && dtype_ != DType::BFloat16 && dtype_ != DType::Float32; ++index)
            buffer_[index] = scale_ * readFloat(dtype_, first + size * index);
        return buffer_;
    }

    void rewind() { passed_ = 0; }

    void passTo(int64_t value) {
        const auto page = static_cast<std::uintptr_t>(getpagesize());
        const char* begin = bytesOf({passed_, value}).data();
        const std::uintptr_t lead = reinterpret_cast<std::uintptr_t>(begin) % page;
        if (bytes_.isMapped)
            ::madvise(const_cast<char*>(begin - lead), lead + bytesOf({passed_, value}).size(), MADV_DONTNEED);
        passed_ = value;
    }

private:
    Bytes bytes_;
    DType dtype_;
    float scale_;
    int64_t passed_ = 0;
    std::vector<float> buffer_;
};

/// That of projection 0, in docs/trace-format.md.
double signAt(int64_t index) {
    std::uint32_t hash = static_cast<std::uint32_t>(index + 1) * 0x9E3779B1U;
    hash = (hash ^ hash >> 15) * 0x85EBCA6BU;
    return ((hash ^ hash >> 13) >> 16 & 1) != 0 ? 1 : -1;
}

float grainOf(std::span<std::vector<float>> lines) {
    double equal = 0;
    double pairs = 0;
    for (std::vector<float>& line : lines) {
        const int64_t size = std::min(kGroup, std::ssize(line));
        for (int64_t begin = 0; size > 0 && begin + size <= std::ssize(line); begin += size) {
            for (int64_t index = begin; index < begin + size; ++index) {
                if (line[index] != 0) equal += static_cast<double>(std::count(&line[begin], &line[index], line[index]));
            }
            pairs += static_cast<double>(size * (size - 1)) / 2;
        }
    }
    return static_cast<float>(equal / std::max(pairs, 1.0));
}

void fill(WeightPrint& print, TensorStream& stream) {
    const Shape& shape = print.shape;
    const int64_t count = checkedCount(shape).value_or(0);
    const int64_t width = shape.size() < 2               ? kWeightLines
                          : shape.back() >= kWeightLines ? shape.back()
                                                         : count / shape[0];
    const int64_t rows = (count + width - 1) / width;
    std::array<std::array<double, kWeightLines>, 4> sums{};
    std::array<std::vector<float>, kWeightLines> columns;
    std::array<std::vector<float>, kWeightLines> lines;
    double squares = 0;
    for (int64_t row = 0; row < rows; ++row) {
        const int64_t wanted = row < kWeightLines ? width : std::min(width, kWeightLines);
        const auto values = stream.read({row * width, std::min(row * width + wanted, count)});
        for (int64_t column = 0; column < wanted; ++column) {
            const float value = column < std::ssize(values) ? values[column] : 0;
            if (column < kWeightLines) {
                sums[0][column] += value;
                sums[1][column] += signAt(row) * value;
                squares += static_cast<double>(value) * value;
                if (row < kGrainValues) columns[column].push_back(value);
            }
            if (row < kWeightLines) {
                sums[2][row] += value;
                sums[3][row] += signAt(column) * value;
                if (column < kGrainValues) lines[row].push_back(value);
            }
        }
        if (row % std::max<int64_t>(kValuesAtOnce / width, 1) == 0) stream.passTo(row * width);
    }
    print.sums.shape = {4, kWeightLines};
    for (const auto& line : sums) print.sums.values.insert(print.sums.values.end(), line.begin(), line.end());
    const auto sampled = static_cast<double>(rows * std::min(width, kWeightLines));
    print.mean = static_cast<float>(std::accumulate(sums[0].begin(), sums[0].end(), 0.0) / sampled);
    print.spread = static_cast<float>(std::sqrt(squares / sampled));
    print.grain = std::max(grainOf(columns), grainOf(lines));
}

}  // namespace

StoredWeights::StoredWeights(const Path& folder) : tensors_(readWeights(folder, watches_)) {
    for (const auto& [name, tensor] : tensors_) {
        const auto scale = tensors_.find(name + "_scale");
        const bool isNarrow = tensor.holdsFloats() && sizeOf(*tensor.dtype) == 1;
        if (isNarrow && scale != tensors_.end() && scale->second.holdsFloats() &&
            checkedCount(scale->second.shape) == 1) {
            scales_[name] = scale->second.toFloats()[0];
        } else if (tensor.shape.size() > 1 &&
                   (isNarrow || (!tensor.holdsFloats() && name.find("weight") != std::string::npos) ||
                    name.ends_with("W_q"))) {
            isPacked_ = true;
        }
    }
    if (!scales_.empty()) std::erase_if(tensors_, [](const auto& each) { return each.first.ends_with("_scale"); });
}

float StoredWeights::scaleOf(const std::string& name) const {
    const auto scale = scales_.find(name);
    return scale == scales_.end() ? 1 : scale->second;
}

std::vector<WeightPrint> StoredWeights::fingerprints(const Progress& progress) const {
    std::vector<WeightPrint> prints;
    for (const auto& [name, tensor] : tensors_) {
        report(progress, static_cast<double>(prints.size()), static_cast<double>(tensors_.size()));
        // Older checkpoints hold masks and frequencies, which a model now makes for itself.
        const bool isBuffer = name.ends_with("inv_freq") || name.ends_with("masked_bias") ||
                              name.ends_with(".attn.bias") || name.ends_with("attention.bias") ||
                              name.ends_with("position_ids");
        WeightPrint& print = prints.emplace_back(
            WeightPrint{name, tensor.shape, tensor.dtype ? nameOf(*tensor.dtype) : tensor.typeName, isBuffer});
        const bool isReadable = tensor.holdsFloats() && (sizeOf(*tensor.dtype) > 1 || scales_.contains(name));
        if (!isReadable || checkedCount(tensor.shape).value_or(0) == 0) continue;
        TensorStream stream(tensor, scaleOf(name));
        fill(print, stream);
    }
    return prints;
}

float StoredWeights::errorOf(const std::string& name, const StoredWeights& other, const std::string& otherName) const {
    const StoredTensor& own = tensors_.at(name);
    const StoredTensor& theirs = other.tensors_.at(otherName);
    TensorStream a(own, scaleOf(name));
    TensorStream b(theirs, other.scaleOf(otherName));
    const bool areAlike = own.dtype == theirs.dtype && scaleOf(name) == other.scaleOf(otherName);
    const int64_t count = checkedCount(own.shape).value_or(0);
    const auto eachPiece = [&](const auto& visit) {
        for (int64_t begin = 0; begin < count; begin += kValuesAtOnce) {
            const Range piece{begin, std::min(begin + kValuesAtOnce, count)};
            if (!visit(piece)) return false;
            a.passTo(piece.end);
            b.passTo(piece.end);
        }
        return true;
    };
    if (areAlike && eachPiece([&](Range piece) { return a.bytesOf(piece) == b.bytesOf(piece); })) return 0;
    a.rewind();
    b.rewind();
    double apart = 0;
    double size = 0;
    eachPiece([&](Range piece) {
        const auto x = a.read(piece);
        const auto y = b.read(piece);
        for (int64_t index = 0; index < piece.size(); ++index) {
            apart += static_cast<double>(x[index] - y[index]) * (x[index] - y[index]);
            size += static_cast<double>(x[index]) * x[index];
        }
        return true;
    });
    return !std::isfinite(apart) ? HUGE_VALF
           : size == 0           ? static_cast<float>(apart > 0)
                                 : static_cast<float>(std::sqrt(apart / size));
}

void StoredWeights::requireUnchanged() const {
    for (const FileWatch& file : watches_) file.requireUnchanged();
}

}  // namespace genscope
