#define HWY_TARGET_INCLUDE "kernels/cpu/linear_tiled.cpp"
#include <hwy/foreach_target.h>

#include "kernels/cpu/linear.h"
#include "kernels/cpu/panels.h"

// A block of weights is packed as panels, whose lanes are outputs, and stays in the second cache while all the vectors
// pass by it. The vectors are read where they lie, and the sums go from registers to the output.
HWY_BEFORE_NAMESPACE();
namespace genscope::kernels::cpu::HWY_NAMESPACE {
namespace {

constexpr int64_t kPanelVectors = kLanes == 16 ? 3 : 2;
constexpr int64_t kPanel = kPanelVectors * kLanes;
constexpr int64_t kBlockOutputs = 48;
constexpr int64_t kBlockWords = kLanes == 16 ? 1024 : 512;

/// Some outputs' weights for some inputs.
struct Block {
    int64_t output, outputs, input, depth;
};

/// The block as it is stored: `count` rows of `width` weights.
template <typename W>
struct Stored {
    Vectors<const W> rows;
    int64_t count, width;

    Stored(const Product& job, const W* weight, Block block)
        : rows{weight + (job.transposed ? block.input * job.weightStride + block.output
                                        : block.output * job.weightStride + block.input),
               job.weightStride},
          count(job.transposed ? block.depth : block.outputs),
          width(job.transposed ? block.outputs : block.depth) {}
};

/// Asks for the next block's weights a few lines at a time, so that they arrive while this one is multiplied.
class Prefetcher {
public:
    Prefetcher(const Product& job, Block block, int64_t turns) {
        withElements(job.element, job.weight, [&](const auto* weight) {
            const Stored stored(job, weight, block);
            row_ = reinterpret_cast<const char*>(stored.rows.data);
            rowsLeft_ = block.outputs > 0 ? stored.count : 0;
            stride_ = job.weightStride * sizeof *weight;
            width_ = stored.width * sizeof *weight + kLine<char> - 1;
        });
        linesOfTurn_ = ceilDiv(rowsLeft_ * ceilDiv(width_, kLine<char>), turns);
    }

    void takeTurn() {
        for (int64_t line = 0; line < linesOfTurn_ && rowsLeft_ > 0; ++line) {
            __builtin_prefetch(row_ + at_, 0, 2);
            at_ += kLine<char>;
            if (at_ < width_) continue;
            at_ = 0;
            row_ += stride_;
            --rowsLeft_;
        }
    }

private:
    const char* row_ = nullptr;
    int64_t rowsLeft_ = 0, stride_ = 0, width_ = 0, at_ = 0, linesOfTurn_ = 0;  // in bytes, but for the counts
};

/// `room` takes the weights that must be converted before they are transposed.
template <typename F, typename W>
void packPanel(const Stored<W>& stored, bool transposed, float* panel, float* room) {
    if (transposed) return packColumns<F>(stored.rows, stored.count, stored.width, {panel, kPanel});
    if constexpr (std::is_same_v<F, W>) {
        packRows(stored.rows, stored.count, stored.width, {panel, kPanel});
    } else {
        const Vectors<F> rows{reinterpret_cast<F*>(room), stored.width + kLine<F>};
        for (int64_t row = 0; row < stored.count; ++row) convertValues(stored.rows[row], stored.width, rows[row]);
        packRows(Vectors<const F>{rows.data, rows.stride}, stored.count, stored.width, {panel, kPanel});
    }
}

/// Not inlined, so that the registers are all its own.
template <typename F>
HWY_NOINLINE void multiplyInto(const Factors<F>& x, int64_t first, const float* panel, float* tile) {
    const Factors<F> rows{x.data, x.rows, x.depth, x.rowStride, kPerWord<F>};
    // Only for pairs: floats are 4% faster without, on an Ice Lake.
    constexpr bool kPrefetches = kPerWord<F> == 2;
    multiplyTile<kPanelVectors, kPrefetches>(rows, first, panel,
                                             [=](int64_t row, int64_t part, V sums) GENSCOPE_INLINED {
                                                 store(sums, tile + (row - first) * kBlockOutputs + part * kLanes);
                                             });
}

/// Adds a tile [kTileRows, kBlockOutputs] to the sums of the blocks before it, and after the last writes the output.
void collect(const Product& job, Block block, int64_t first, const float* tile, Vectors<float> sums) {
    const bool isFirst = block.input == 0, isLast = block.input + block.depth == job.inputs;
    const V scale = all(job.scale * (job.element == Element::Float8E4M3 ? kWidenedUnit<Float8E4M3> : 1));
    const AnyVectors out{job.out[first] + block.output, job.out.stride};
    const int64_t rows = std::min(kTileRows, job.count - first);
    for (int64_t at = 0; at < block.outputs; at += kLanes) {
        const int64_t left = block.outputs - at;
        const V bias = job.bias != nullptr ? load(job.bias + block.output + at, left) : all(0);
        for (int64_t row = 0; row < rows; ++row) {
            V sum = load(tile + row * kBlockOutputs + at);
            if (!isFirst) sum += load(sums[first + row] + at);
            isLast ? store(hn::MulAdd(sum, scale, bias), out[row] + at, left) : store(sum, sums[first + row] + at);
        }
    }
}

template <typename F>
void multiplyBlock(const Product& job, Block block, Block next) {
    constexpr int64_t kRoom = (kBlockWords + kLine<float>)*kPanel;
    float* room = scratch(Scratch::Task, kRoom + (kBlockWords + kTileRows + job.count) * kBlockOutputs);
    const Vectors<float> panels{room + kRoom, block.depth / kPerWord<F> * kPanel};
    float* tile = panels.data + kBlockWords * kBlockOutputs;
    const Vectors<float> sums{tile + kTileRows * kBlockOutputs, kBlockOutputs};
    const int64_t panelCount = ceilDiv(block.outputs, kPanel);
    withElements(job.element, job.weight, [&](const auto* weight) HWY_ATTR {
        for (int64_t panel = 0; panel < panelCount; ++panel) {
            const Block part{block.output + panel * kPanel, std::min(kPanel, block.outputs - panel * kPanel),
                             block.input, block.depth};
            packPanel<F>(Stored(job, weight, part), job.transposed, panels[panel], room);
        }
    });
    const Factors<F> x{job.x.as<F>().data + block.input, job.count, block.depth / kPerWord<F>, job.x.stride};
    Prefetcher prefetcher(job, next, ceilDiv(job.count, kTileRows) * panelCount);
    for (int64_t first = 0; first < job.count; first += kTileRows) {
        for (int64_t row = first; row < std::min(first + kTileRows, job.count); ++row) {
            for (int64_t at = 0; at < kBlockOutputs + kLine<float>; at += kLine<float>)
                __builtin_prefetch((job.out[row] + (block.output + std::min(at, block.outputs - 1))).data, 1, 2);
        }
        for (int64_t panel = 0; panel < panelCount; ++panel) {
            prefetcher.takeTurn();
            multiplyInto(x, first, panels[panel], tile + panel * kPanel);
        }
        collect(job, block, first, tile, sums);
    }
}

template <typename F>
void multiplyAll(const Product& job) {
    const int64_t words = job.inputs / kPerWord<F>;
    const int64_t depth = ceilDiv(ceilDiv(words, ceilDiv(words, kBlockWords)), kLine<float>) * kLine<F>;
    const auto blockAt = [&](int64_t output, int64_t input) {
        return Block{output, std::min(kBlockOutputs, job.outputs - output), input, std::min(depth, job.inputs - input)};
    };
    const int64_t cost = job.count * words * kBlockOutputs / 128;
    inParallel(ceilDiv(job.outputs, kBlockOutputs), cost, [&](int64_t begin, int64_t end) HWY_ATTR {
        for (int64_t output = begin * kBlockOutputs; output < end * kBlockOutputs; output += kBlockOutputs) {
            for (int64_t input = 0; input < job.inputs; input += depth) {
                const bool goesOn = input + depth < job.inputs;
                multiplyBlock<F>(job, blockAt(output, input),
                                 goesOn ? blockAt(output, input + depth) : blockAt(output + kBlockOutputs, 0));
            }
        }
    });
}

void multiplyTiled(const Product& job) {
    if (job.isPaired()) return multiplyAll<PairedIfBuilt>(job);
    multiplyAll<float>(job);
}

}  // namespace
}  // namespace genscope::kernels::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace genscope::kernels::cpu {

HWY_EXPORT(multiplyTiled);

void multiplyTiled(const Product& job) {
    HWY_DYNAMIC_DISPATCH(multiplyTiled)(job);
}

}  // namespace genscope::kernels::cpu
#endif
