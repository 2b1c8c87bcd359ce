#include <QTest>

#include "core/engine/device/ops.h"
#include "core/engine/device/trials.h"
#include "kernels/scalar.h"

namespace genscope::test {
namespace {

bool same(float a, float b) {
    return std::isnan(a) ? std::isnan(b) : kernels::bitsAs<std::uint32_t>(a) == kernels::bitsAs<std::uint32_t>(b);
}

template <typename T>
void checkWidening(DType dtype) {
    for (int bits = 0; bits < 1 << (8 * sizeof(T)); ++bits) {
        const T stored{static_cast<decltype(T::bits)>(bits)};
        QVERIFY(same(kernels::toFloat(stored), readFloat(dtype, reinterpret_cast<const char*>(&stored))));
    }
}

/// At each tie between neighbours of either type, and on both sides of it.
template <typename T>
void checkRounding(DType dtype) {
    std::vector<float> values;
    for (std::uint32_t high = 0; high < 1U << 20; high += (high >> 11 & 0xFFU) - 100 < 45 ? 1 : 8) {
        for (const std::uint32_t word : {(high << 12) - 1, high << 12, (high << 12) + 1})
            values.push_back(kernels::bitsAs<float>(word));
    }
    const Tensor rounded = Tensor::allocate({}, dtype, {std::ssize(values)});
    ops::write(values, rounded);
    for (size_t index = 0; index < values.size(); ++index) {
        T got{};
        kernels::assign(got, values[index]);
        QVERIFY(same(kernels::toFloat(got), kernels::toFloat(rounded.data<T>()[index])));
    }
}

}  // namespace

/// The CUDA kernels' own code, run on the host over the grids that a GPU would get.
class CudaGridsTest : public QObject {
    Q_OBJECT

private Q_SLOTS:
    void eachKernelAgreesWithLibTorch() {
        for (const DType dtype : {DType::Float32, DType::BFloat16, DType::Float16}) {
            for (std::uint32_t seed = 0; seed < 12; ++seed) {
                for (const auto& outcome : trials::compareCudaKernels({}, dtype, seed)) {
                    QVERIFY2(outcome.agrees(),
                             qPrintable(
                                 QString("seed %1: %2: %3").arg(seed).arg(outcome.kernel.c_str()).arg(outcome.error)));
                }
            }
        }
    }

    void everyStoredValueIsWidenedExactly() {
        checkWidening<kernels::BFloat16>(DType::BFloat16);
        checkWidening<kernels::Float16>(DType::Float16);
        checkWidening<kernels::Float8E4M3>(DType::Float8E4M3);
        checkWidening<kernels::Float8E5M2>(DType::Float8E5M2);
    }

    void resultsAreRoundedAsLibTorchDoes() {
        checkRounding<kernels::BFloat16>(DType::BFloat16);
        checkRounding<kernels::Float16>(DType::Float16);
    }
};

}  // namespace genscope::test

QTEST_GUILESS_MAIN(genscope::test::CudaGridsTest)
#include "cuda_grids_test.moc"
