#include "core/engine/device/torch/ops.h"

#include <bit>

#include <ATen/TensorOperators.h>
#include <ATen/core/Tensor.h>
#include <ATen/ops/arange.h>
#include <ATen/ops/cat.h>
#include <ATen/ops/constant_pad_nd.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/from_blob.h>
#include <ATen/ops/full.h>
#include <ATen/ops/gelu.h>
#include <ATen/ops/layer_norm.h>
#include <ATen/ops/mm.h>
#include <ATen/ops/mul.h>
#include <ATen/ops/scaled_dot_product_attention.h>
#include <ATen/ops/silu.h>
#include <ATen/ops/softplus.h>

#include "core/engine/device/torch/bridge.h"

namespace genscope::libtorch {
namespace {

/// The most bytes of the dense mask that LibTorch's attention needs, which decides how many queries it gets at once.
constexpr int64_t kHostMaskBytes = int64_t{16} << 20;
constexpr int64_t kCudaMaskBytes = int64_t{64} << 20;
/// Weights converted at once: what stays in a core's cache, or enough to keep a GPU busy.
constexpr int64_t kHostTileValues = int64_t{1} << 18;
constexpr int64_t kCudaTileValues = int64_t{1} << 25;

at::ScalarType scalarType(DType dtype) {
    switch (dtype) {
        case DType::Float64: return at::kDouble;
        case DType::Float32: return at::kFloat;
        case DType::BFloat16: return at::kBFloat16;
        case DType::Float16: return at::kHalf;
        case DType::Float8E4M3: return at::kFloat8_e4m3fn;
        case DType::Float8E5M2: return at::kFloat8_e5m2;
        case DType::Int64: return at::kLong;
        case DType::UInt8: return at::kByte;
        default: throw std::runtime_error("tensors of type " + nameOf(dtype) + " are not supported in computations");
    }
}

at::IntArrayRef refer(const Dims& dims) {
    return {dims.begin(), dims.size()};
}

at::Tensor view(const Tensor& tensor) {
    const c10::Device device = physical(tensor.device());
    const auto options = at::TensorOptions(scalarType(tensor.dtype())).device(device);
    if (tensor.count() == 0) return at::empty(refer(tensor.shape()), options);
    return at::for_blob(tensor.data(), refer(tensor.shape()))
        .strides(refer(tensor.strides()))
        .options(options)
        .target_device(device)
        .make_tensor();
}

at::Tensor floats(const Tensor& tensor) {
    return view(tensor).to(at::kFloat);
}

at::Tensor activated(const at::Tensor& x, Activation activation) {
    switch (activation) {
        case Activation::Silu: return at::silu(x);
        case Activation::Gelu: return at::gelu(x);
        case Activation::GeluTanh: return at::gelu(x, "tanh");
        case Activation::Relu: return x.relu();
        case Activation::ReluSquared: return x.relu().square_();
        case Activation::Tanh: return x.tanh();
    }
    throw std::logic_error("unknown activation");
}

/// [rows, queries, runs, 2] as booleans [rows, queries, keys]
at::Tensor visibleKeys(const at::Tensor& runs, int64_t keys) {
    const at::Tensor key = at::arange(keys, runs.options());
    return ((key >= runs.narrow(3, 0, 1)) & (key < runs.narrow(3, 1, 1))).any(2);
}

/// What attention adds to the scores, with each query's row given `times` over: [rows, 1, queries × times, room].
at::Tensor biasOf(const at::Tensor& runs, int64_t times, int64_t room, at::ScalarType type) {
    const at::Tensor bias = at::full({runs.size(0), runs.size(1), times, room}, -HUGE_VAL, runs.options().dtype(type));
    return bias.masked_fill_(visibleKeys(runs, room).unsqueeze(2), 0).flatten(1, 2).unsqueeze(1);
}

/// A GPU's memory-efficient attention takes only heads whose width is a multiple of 8.
at::Tensor widened(const at::Tensor& heads) {
    const int64_t lack = -heads.size(-1) & 7;
    return lack == 0 || !heads.is_cuda() ? heads : at::constant_pad_nd(heads, {0, lack});
}

/// For weights of another type than the arithmetic. They stay as stored, and only a tile is ever widened.
void multiplyInTiles(const at::Tensor& x, const at::Tensor& weight, float scale, const at::Tensor& out) {
    const int64_t tileValues = x.is_cuda() ? kCudaTileValues : kHostTileValues;
    const int64_t tileRows = std::min(weight.size(0), std::max<int64_t>(tileValues / weight.size(1), 16));
    const at::Tensor buffer = at::empty({tileRows, weight.size(1)}, x.options());
    for (int64_t first = 0; first < weight.size(0); first += tileRows) {
        const int64_t count = std::min(tileRows, weight.size(0) - first);
        const at::Tensor tile = buffer.narrow(0, 0, count).copy_(weight.narrow(0, first, count));
        // Scaled before the product: the unscaled sums of 8-bit weights can overflow float16.
        if (scale != 1) tile.mul_(scale);
        out.narrow(1, first, count).copy_(at::mm(x, tile.t()));
    }
}

}  // namespace

void copy(const Tensor& from, const Tensor& to) {
    // Our host memory is pageable, so CUDA has taken it by the time that the call returns, and needs no wait.
    const bool goesToGpu = to.device().isCuda && !from.device().isCuda;
    guarded([&] { view(to).copy_(view(from), goesToGpu); });
}

void zero(const Tensor& x) {
    guarded([&] { view(x).zero_(); });
}

void add(const Tensor& x, const Tensor& y, double scale) {
    guarded([&] { view(x).add_(view(y), scale); });
}

void scale(const Tensor& x, double factor) {
    guarded([&] { view(x).mul_(factor); });
}

void activate(const Tensor& x, Activation activation) {
    guarded([&] { view(x).copy_(activated(view(x), activation)); });
}

void gate(const Tensor& x, const Tensor& gate, Activation activation) {
    guarded([&] { view(x).mul_(activated(view(gate), activation)); });
}

void lookUp(const Tensor& table, const Tensor& indices, const Tensor& out) {
    guarded([&] { view(out).copy_(view(table).index_select(0, view(indices).flatten()).view(refer(out.shape()))); });
}

void addToRows(const Tensor& x, const Tensor& indices, const Tensor& y, const Tensor& weights) {
    guarded([&] {
        view(x).index_add_(0, view(indices), (floats(y) * floats(weights).unsqueeze(1)).to(scalarType(x.dtype())));
    });
}

void linear(const Tensor& x, const Matrix& matrix, const Tensor& out) {
    guarded([&] {
        const at::Tensor input = view(x).reshape({-1, x.size(-1)});
        at::Tensor output = view(out).view({-1, out.size(-1)});
        if (matrix.weight.dtype() == x.dtype() && matrix.scale == 1) {
            at::mm_out(output, input, view(matrix.weight).t());
        } else {
            multiplyInTiles(input, view(matrix.weight), matrix.scale, output);
        }
        if (matrix.bias.defined()) output.add_(view(matrix.bias));
    });
}

void normalize(const Tensor& x, const Norm& norm, const Tensor& out) {
    guarded([&] {
        if (norm.bias.defined()) {
            view(out).copy_(at::layer_norm(floats(x), {x.size(-1)}, view(norm.weight), view(norm.bias), norm.epsilon));
            return;
        }
        const at::Tensor grouped = floats(x).unflatten(-1, {norm.groups, -1});
        const at::Tensor inverseRms = grouped.square().mean(-1, true).add_(norm.epsilon).rsqrt_();
        view(out).copy_((grouped * inverseRms).flatten(-2).mul_(view(norm.weight)));
    });
}

void rotate(const Tensor& queries, const Tensor& keys, const Tensor& positions, const Rotation& rotation) {
    guarded([&] {
        const int64_t axes = rotation.frequencies.size(0);
        const int64_t half = rotation.frequencies.size(1);
        const at::Tensor places = floats(positions).reshape({axes, queries.size(0), queries.size(1), 1, 1});
        // [rows, fed, 1, half]
        const at::Tensor angles = (places * view(rotation.frequencies).view({axes, 1, 1, 1, half})).sum(0);
        const at::Tensor cos = angles.cos().mul_(rotation.scale);
        const at::Tensor sin = angles.sin().mul_(rotation.scale);
        for (const at::Tensor& x : {view(queries), view(keys)}) {
            const at::Tensor low = x.narrow(3, 0, half);
            const at::Tensor high = x.narrow(3, half, half);
            x.copy_(at::cat({low * cos - high * sin, high * cos + low * sin}, 3));
        }
    });
}

void attend(const Tensor& queries, const Tensor& keys, const Tensor& values, const Mask& mask, HeadMap heads,
            double scale, const Tensor& out) {
    guarded([&] {
        const int64_t count = queries.size(2);
        const int64_t group = heads.queriesPerKv;
        const auto headsToRead = [&](const at::Tensor& all) {
            if (heads.firstQueryHead % group == 0 && count % group == 0) {
                return all.narrow(1, heads.firstQueryHead / group, count / group);
            }
            const at::Tensor query = at::arange(count, all.options().dtype(at::kLong)) + heads.firstQueryHead;
            return all.index_select(1, query.div(group, "floor"));
        };
        const at::Tensor k = widened(headsToRead(view(keys)));
        const at::Tensor v = widened(headsToRead(view(values)));
        // With a mask, only the float32 fallback takes grouped heads. So those that share a KV head go in as more
        // queries of one head.
        const int64_t sharing = count / k.size(1);
        const auto byKvHead = [&](const Tensor& x) {  // [rows, KV heads, fed, sharing, head_dim]
            return view(x).unflatten(2, {k.size(1), sharing}).transpose(1, 2);
        };
        // A GPU's allocator keeps what is freed, so masks of ever new sizes would fill it.
        const auto rounded = static_cast<int64_t>(std::bit_ceil<std::uint64_t>(std::max<int64_t>(mask.keys, 16)));
        const int64_t room = k.is_cuda() ? rounded : mask.keys;
        const int64_t bytesOfQuery = std::max<int64_t>(queries.size(0) * sharing * room * k.element_size(), 1);
        const int64_t tile = std::max<int64_t>((k.is_cuda() ? kCudaMaskBytes : kHostMaskBytes) / bytesOfQuery, 1);
        for (int64_t first = 0; first < queries.size(1); first += tile) {
            const int64_t length = std::min(tile, queries.size(1) - first);
            const at::Tensor q = widened(byKvHead(queries).narrow(2, first, length).flatten(2, 3));
            const at::Tensor bias = biasOf(view(mask.runs).narrow(1, first, length), sharing, room, k.scalar_type());
            const at::Tensor mixed =
                at::scaled_dot_product_attention(q, k, v, bias.narrow(3, 0, mask.keys), 0, false, scale);
            byKvHead(out)
                .narrow(2, first, length)
                .copy_(mixed.narrow(3, 0, out.size(3)).unflatten(2, {length, sharing}));
        }
    });
}

void zeroPadding(const Tensor& x, const Mask& mask) {
    guarded([&] { view(x).masked_fill_(visibleKeys(view(mask.runs), mask.keys).logical_not_().transpose(1, 2), 0); });
}

void convolve(const Tensor& x, const Convolution& convolution, const Tensor& windowBefore, const Tensor& windowAfter,
              const Tensor& out) {
    guarded([&] {
        const int64_t fed = x.size(1);
        const at::Tensor weight = view(convolution.weight);
        const at::Tensor history = at::cat({view(windowBefore), view(x)}, 1);
        at::Tensor sum = history.narrow(1, 0, fed) * weight.select(1, 0);
        for (int64_t tap = 1; tap < weight.size(1); ++tap)
            sum.addcmul_(history.narrow(1, tap, fed), weight.select(1, tap));
        if (convolution.bias.defined()) sum.add_(view(convolution.bias));
        view(windowAfter).copy_(history.narrow(1, fed, weight.size(1) - 1));
        view(out).copy_(sum);
    });
}

void scan(const ScanInputs& inputs, const Ssm& ssm, const Tensor& stateBefore, const Tensor& stateAfter,
          const Tensor& out) {
    guarded([&] {
        const int64_t groups = inputs.b.size(2);
        const auto byGroup = [&](const at::Tensor& tensor, int64_t axis) {
            return tensor.unflatten(axis, {groups, -1});
        };
        const at::Tensor x = floats(inputs.x);
        const at::Tensor biased =
            ssm.stepBias.defined() ? floats(inputs.step) + view(ssm.stepBias) : floats(inputs.step);
        const at::Tensor step = at::softplus(biased).clamp_(ssm.minStep, ssm.maxStep).unsqueeze(3);

        // Each of these broadcasts against the state, [rows, groups, heads of a group, head_dim, state].
        const at::Tensor rate = byGroup(view(ssm.decayRate), 0).unsqueeze(2);
        const at::Tensor steps = byGroup(step, 2).unsqueeze(5);
        const at::Tensor drive = byGroup(x * step, 2).unsqueeze(5);
        const at::Tensor b = floats(inputs.b).unsqueeze(3).unsqueeze(3);
        const at::Tensor c = floats(inputs.c).unsqueeze(4);
        const at::Tensor state = byGroup(view(stateAfter).copy_(view(stateBefore)), 1);
        const at::Tensor y = x * view(ssm.skip).unsqueeze(1);
        for (int64_t t = 0; t < x.size(1); ++t) {
            state.mul_((steps.select(1, t) * rate).exp_()).addcmul_(drive.select(1, t), b.select(1, t));
            y.select(1, t).add_(state.flatten(2, 3).matmul(c.select(1, t)).view({x.size(0), x.size(2), x.size(3)}));
        }
        view(out).copy_(y);
    });
}

}  // namespace genscope::libtorch
