#include "kernels/cpu/kernels.h"

#include <QTest>
#include <array>
#include <cmath>
#include <numeric>
#include <thread>

#include "core/engine/device/cpu_ops.h"
#include "core/engine/device/ops.h"
#include "core/engine/device/torch/ops.h"
#include "core/engine/device/trials.h"
#include "kernels/cpu/threads.h"

#define QVERIFY_CLOSE(got, due)                                               \
    QVERIFY2(trials::errorOf(got, due) <= trials::toleranceOf((got).dtype()), \
             qPrintable(QString("seed %1: off by %2").arg(seed).arg(trials::errorOf(got, due))))

namespace genscope::test {
namespace {

using trials::RandomOperands;
constexpr DType kFloat = DType::Float32;
constexpr std::uint32_t kSeeds = 40;
constexpr std::array kTypes{kFloat, DType::BFloat16, DType::Float16};

struct Trial {
    std::uint32_t seed;
    DType dtype;
};

/// `seeds` trials in float32, and then half as many in each 16-bit type.
std::vector<Trial> trialsOf(std::uint32_t seeds) {
    std::vector<Trial> all;
    for (std::uint32_t seed = 0; seed < 2 * seeds; ++seed)
        all.push_back({seed, kTypes[seed < seeds ? 0 : 1 + 2 * (seed - seeds) / seeds]});
    return all;
}

/// By LibTorch.
Tensor converted(const Tensor& x, DType dtype) {
    Tensor copy = Tensor::allocate({}, dtype, x.shape());
    libtorch::copy(x, copy);
    return copy;
}

/// Whether the values are equal, or both NaN.
bool same(const Tensor& a, const Tensor& b) {
    return trials::errorOf(converted(a, kFloat), converted(b, kFloat)) == 0;
}

Tensor integers(const Dims& shape, RandomOperands& draw, int64_t least, int64_t most) {
    Tensor tensor = Tensor::allocate({}, DType::Int64, shape);
    std::generate_n(tensor.data<int64_t>(), tensor.count(), [&] { return draw.between(least, most); });
    return tensor;
}

/// Runs that may be empty, overlap, come in any order, or pass the keys' ends.
Mask anyMask(RandomOperands& draw, int64_t rows, int64_t queries, int64_t keys) {
    return {integers({rows, queries, draw.between(1, 4), 2}, draw, -2, keys + 2), keys};
}

}  // namespace

/// Each CPU kernel against LibTorch, in every instruction set that this machine runs.
class KernelsTest : public QObject {
    Q_OBJECT

private Q_SLOTS:
    void initTestCase_data() {
        qputenv("OMP_NUM_THREADS", "3");
        QCOMPARE(kernels::cpu::threadCount(), 3);
        if (kernels::cpu::instructionSets().empty()) QSKIP("this CPU runs none of the kernels");
        QTest::addColumn<QString>("instructionSet");
        for (const std::string& name : kernels::cpu::instructionSets()) QTest::newRow(name.c_str()) << name.c_str();
    }

    void init() {
        QFETCH_GLOBAL(QString, instructionSet);
        kernels::cpu::useInstructionSet(instructionSet.toStdString());
    }

    void linearConvolutionAndScan() {
        for (const auto [seed, dtype] : trialsOf(kSeeds)) {
            const int64_t mostVectors = seed % 8 == 0 ? 1100 : 40;
            for (const auto& outcome :
                 trials::compare({cpu::linear, cpu::convolve, cpu::scan}, {}, dtype, seed, mostVectors)) {
                QVERIFY2(
                    outcome.agrees(),
                    qPrintable(QString("seed %1: %2: %3").arg(seed).arg(outcome.kernel.c_str()).arg(outcome.error)));
            }
        }
    }

    /// Small whole numbers sum exactly, so one weight out of place shows, even in 16 bits and over several blocks.
    void deepProductsAreExact() {
        constexpr std::array kStored{kFloat, DType::BFloat16, DType::Float16, DType::Float8E4M3, DType::Float8E5M2};
        for (std::uint32_t seed = 0; seed < 60; ++seed) {
            RandomOperands draw({}, seed);
            const DType dtype = kTypes[seed % 3], stored = kStored[seed % 5];
            const int64_t count = seed % 2 == 0 ? draw.between(1, 11) : draw.between(12, 30);
            const int64_t inputs = draw.between(1, 2300) * (seed % 7 == 0 ? 1 : 2), outputs = draw.between(1, 110);
            const auto whole = [&](DType type, const Dims& shape) {
                return converted(integers(shape, draw, -3, 3), type);
            };
            const Tensor x = whole(dtype, {count, inputs + 1}).narrow(1, {1, inputs + 1});
            const Matrix matrix{
                seed % 4 < 2 ? whole(stored, {outputs, inputs}) : whole(stored, {inputs, outputs}).transposed(0, 1),
                0.5, whole(kFloat, {outputs})};
            const Tensor got = draw.cut(dtype, {count, outputs}), due = converted(got, kFloat);
            QVERIFY(cpu::linear(x, matrix, got));
            libtorch::linear(converted(x, kFloat), matrix, due);
            QVERIFY2(same(got, converted(due, dtype)), qPrintable(QString("seed %1").arg(seed)));
        }
    }

    /// Every value of the 16-bit types, and the floats on and beside each tie between two of them.
    void conversionsRoundAsLibTorchDoes() {
        for (const DType dtype : {DType::BFloat16, DType::Float16}) {
            const Tensor narrow = Tensor::allocate({}, dtype, {1 << 16});
            std::iota(narrow.data<std::uint16_t>(), narrow.data<std::uint16_t>() + narrow.count(), 0);
            const Tensor wide = Tensor::allocate({}, kFloat, narrow.shape());
            QVERIFY(cpu::copy(narrow, wide) && same(wide, narrow));
            const std::uint32_t tie = dtype == DType::BFloat16 ? 0x8000 : 0x1000;
            for (const std::uint32_t offset : {0U, tie - 1, tie, tie + 1, 0x7FFFFFU}) {
                const Tensor floats = ops::clone(wide), got = ops::clone(narrow);
                for (std::uint32_t& bits : std::span(floats.data<std::uint32_t>(), floats.count())) bits += offset;
                QVERIFY(cpu::copy(floats, got) && same(got, converted(floats, dtype)));
            }
        }
    }

    void aMatrixIsTransposedAsItIsNarrowed() {
        for (std::uint32_t seed = 0; seed < 10; ++seed) {
            RandomOperands draw({}, seed);
            const Tensor wide = draw.cut(kFloat, {draw.between(1, 200), draw.between(1, 200)});
            const Tensor got = draw.cut(kTypes[1 + seed % 2], {wide.size(1), wide.size(0)}).transposed(0, 1);
            QVERIFY(cpu::copy(wide, got) && same(got, converted(wide, got.dtype())));
        }
    }

    void aWrongKernelFailsItsTrial() {
        const auto unscaled = [](const Tensor& x, const Matrix& matrix, const Tensor& out) {
            return cpu::linear(x, {matrix.weight, 1, matrix.bias}, out);
        };
        const auto forgetful = [](const ScanInputs& inputs, const Ssm& ssm, const Tensor& before, const Tensor& after,
                                  const Tensor& out) { return cpu::scan(inputs, ssm, before, ops::clone(after), out); };
        for (const auto& outcome : trials::compare({unscaled, cpu::convolve, forgetful}, {}, kFloat, 0, 4)) {
            const QString name = outcome.kernel.c_str();
            QCOMPARE(outcome.agrees(), !name.contains("float8") && !name.contains("scan"));
        }
    }

    void everyStoredValueIsWidenedExactly() {
        constexpr int64_t kInputs = 33;
        for (const DType stored : {DType::BFloat16, DType::Float16, DType::Float8E4M3, DType::Float8E5M2}) {
            const int64_t outputs = int64_t{1} << (8 * sizeOf(stored));
            const Tensor weight = Tensor::allocate({}, stored, {outputs, kInputs});
            ops::zero(weight);
            const auto valueOf = [&](int64_t bits) {
                return weight.data<char>() + (bits * kInputs + bits % kInputs) * sizeOf(stored);
            };
            for (int64_t bits = 0; bits < outputs; ++bits) std::memcpy(valueOf(bits), &bits, sizeOf(stored));
            const Tensor got = Tensor::allocate({}, kFloat, {1, outputs});
            QVERIFY(cpu::linear(RandomOperands({}, 0).dense(kFloat, {1, kInputs}, 1, 1), {weight}, got));
            for (int64_t bits = 0; bits < outputs; ++bits) {
                const float due = readFloat(stored, valueOf(bits));
                QVERIFY(std::isnan(due) ? std::isnan(got.data<float>()[bits]) : got.data<float>()[bits] == due);
            }
        }
    }

    void attention() {
        for (const auto [seed, dtype] : trialsOf(2 * kSeeds)) {
            RandomOperands draw({}, seed);
            const int64_t rows = draw.between(1, 2), fed = draw.between(1, draw.toss() ? 3 : 70);
            const int64_t heads = draw.between(1, 4), count = draw.between(1, 300);
            const int64_t width = draw.toss() ? draw.between(1, 140) : 16 * draw.between(1, 9);
            const HeadMap map{draw.between(0, 2), draw.between(1, 3)};
            const int64_t kvHeads = (map.firstQueryHead + heads - 1) / map.queriesPerKv + 1;
            const auto cached = [&, type = dtype] {
                return draw.toss() ? draw.dense(type, {rows, kvHeads, count + 3, width}).narrow(2, {0, count})
                                   : draw.dense(type, {rows, count, kvHeads, width}).transposed(1, 2);
            };
            const Tensor queries = draw.cut(dtype, {rows, fed, heads * width}).splitLast(width);
            const Tensor keys = cached(), values = cached();
            const Tensor got = draw.dense(dtype, queries.shape()), due = converted(got, kFloat);
            const Mask mask = anyMask(draw, rows, fed, count);
            QVERIFY(cpu::attend(queries, keys, values, mask, map, 0.7, got));
            libtorch::attend(converted(queries, kFloat), converted(keys, kFloat), converted(values, kFloat), mask, map,
                             0.7, due);
            QVERIFY_CLOSE(got, due);
        }
    }

    void attentionPassesOnANanThatItSees() {
        for (int trial = 0; trial < 18; ++trial) {
            const int64_t fed = trial % 2 == 0 ? 1 : 20;
            RandomOperands draw({}, 0);
            std::array operands{draw.dense(kFloat, {1, fed, 1, 16}), draw.dense(kFloat, {1, 1, 130, 16}),
                                draw.dense(kFloat, {1, 1, 130, 16})};
            operands[trial / 2 % 3].data<float>()[0] = NAN;
            for (Tensor& operand : operands) operand = converted(operand, kTypes[trial / 6]);
            const Mask mask{integers({1, fed, 1, 2}, draw, 130, 130), 130};
            ops::zero(mask.runs.narrow(3, {0, 1}));
            const Tensor got = ops::clone(operands[0]);
            QVERIFY(cpu::attend(operands[0], operands[1], operands[2], mask, {}, 1, got));
            QVERIFY(std::isnan(ops::readFloats(got)[0]));
        }
    }

    void activations() {
        for (const auto [seed, dtype] : trialsOf(kSeeds)) {
            RandomOperands draw({}, seed);
            const auto activation = static_cast<Activation>(seed % 6);
            const float reach = std::array{0.1F, 4.0F, 12.0F, 300.0F, 1e9F}[seed % (dtype == DType::Float16 ? 3 : 5)];
            const Tensor floats = draw.dense(kFloat, {draw.between(1, 90), draw.between(1, 200)}, -reach, reach);
            floats.data<float>()[draw.between(0, floats.count() - 1)] = NAN;
            const Tensor x = converted(floats, dtype);
            const Tensor got = draw.cut(dtype, x.shape()), due = ops::clone(got);
            QVERIFY(cpu::gate(got, x, activation));
            libtorch::gate(due, x, activation);
            QVERIFY_CLOSE(got, due);
            libtorch::copy(got, due);
            QVERIFY(cpu::activate(got, activation));
            libtorch::activate(due, activation);
            QVERIFY_CLOSE(got, due);
        }
    }

    void normsAndRotations() {
        for (const auto [seed, dtype] : trialsOf(kSeeds)) {
            RandomOperands draw({}, seed);
            const int64_t rows = draw.between(1, 3), fed = draw.between(1, 60), half = draw.between(2, 45);
            const int64_t groups = draw.between(1, 3), width = 2 * half * groups, axes = draw.toss() ? 1 : 3;
            const Tensor got = draw.cut(dtype, {rows, fed, width}), due = ops::clone(got);
            const Norm norm{draw.dense(kFloat, {width}), draw.toss() ? draw.dense(kFloat, {width}) : Tensor(), 1e-3,
                            groups};
            const Tensor residual = draw.cut(kFloat, got.shape());
            const Tensor& x = draw.toss() ? residual : got;
            libtorch::normalize(x, norm, due);
            QVERIFY(cpu::normalize(x, norm, got));
            QVERIFY_CLOSE(got, due);

            const Tensor gotKeys = draw.dense(dtype, {rows, fed, 1, 2 * half}), dueKeys = ops::clone(gotKeys);
            const Tensor positions = integers({axes, rows, fed}, draw, 0, axes == 1 ? 5000 : 9);
            const Rotation rotation{draw.dense(kFloat, {axes, half}, 0, 1), 1.2};
            QVERIFY(cpu::rotate(got.splitLast(2 * half), gotKeys, positions, rotation));
            libtorch::rotate(due.splitLast(2 * half), dueKeys, positions, rotation);
            QVERIFY_CLOSE(got, due);
            QVERIFY_CLOSE(gotKeys, dueKeys);
        }
    }

    void copiesSumsAndLookUps() {
        for (const auto [seed, dtype] : trialsOf(kSeeds)) {
            RandomOperands draw({}, seed);
            const Dims shape{draw.between(1, 3), draw.between(1, 20), draw.between(1, 70)};
            const Tensor got = draw.cut(dtype, shape), due = ops::clone(got), other = draw.cut(kTypes[seed % 3], shape);
            const Tensor table = draw.cut(kTypes[draw.between(0, 2)], {9, shape[2]});
            const Tensor ids = integers({shape[0], shape[1]}, draw, 0, 8);
            const Mask mask = anyMask(draw, shape[0], 1, shape[1]);
            QVERIFY(cpu::lookUp(table, ids, got) && cpu::add(got, other, 0.3) && cpu::scale(got, -1.7) &&
                    cpu::zeroPadding(got, mask));
            libtorch::lookUp(table, ids, due);
            libtorch::add(due, other, 0.3);
            libtorch::scale(due, -1.7);
            libtorch::zeroPadding(due, mask);
            QVERIFY_CLOSE(got, due);

            const Range some{draw.between(0, shape[1] - 1), shape[1]};
            const Tensor source = draw.cut(dtype, shape);
            QVERIFY(cpu::copy(source.narrow(1, some), got.narrow(1, some)) && cpu::zero(got.narrow(2, {0, 1})));
            libtorch::copy(source.narrow(1, some), due.narrow(1, some));
            libtorch::zero(due.narrow(2, {0, 1}));
            QVERIFY_CLOSE(got, due);

            const Tensor gotRows = draw.cut(dtype, {9, shape[2]}), dueRows = ops::clone(gotRows);
            const Tensor added = draw.cut(dtype, {ids.count(), shape[2]}), weights = draw.dense(kFloat, {ids.count()});
            QVERIFY(cpu::addToRows(gotRows, ids.reshaped({ids.count()}), added, weights));
            libtorch::addToRows(dueRows, ids.reshaped({ids.count()}), added, weights);
            QVERIFY_CLOSE(gotRows, dueRows);
        }
    }

    void summariesFollowTheirFormulas() {
        for (std::uint32_t seed = 0; seed < 2 * kSeeds; ++seed) {
            RandomOperands draw({}, seed);
            const float reach = std::array{1.0F, 1.0F, 1e-25F, 1e25F}[seed % 4];
            const int64_t width = draw.between(1, 2000);
            const Tensor x = draw.dense(kFloat, {2, 6, width}, -reach, reach);
            for (const float odd : {-0.0F, NAN, HUGE_VALF}) x.data<float>()[draw.between(0, x.count() - 1)] = odd;
            const kernels::SummaryJob job{x.data<float>(), draw.toss() ? x.data<float>() + 6 * width : nullptr, 6,
                                          width, 3};
            std::array<kernels::Summary, 6> all{};
            kernels::cpu::summarize(job, all.data());
            for (int64_t vector = 0; vector < 6; ++vector) {
                const kernels::Summary got = all[vector], due = kernels::summarizeLane(job, vector, 0, 1);
                const auto close = [](double a, double b, double size) {
                    return std::isfinite(b) ? a == b || std::abs(a - b) <= 1e-6 * size : !std::isfinite(a);
                };
                QVERIFY(got.digest == due.digest && got.previousDigest == due.previousDigest);
                QCOMPARE(got.nonFinite, due.nonFinite);
                QVERIFY(close(got.squares, due.squares, due.squares));
                QVERIFY(close(got.changeSquares, due.changeSquares, due.changeSquares));
                for (int k = 0; k < kernels::kProjections; ++k)
                    QVERIFY(close(got.projection[k], due.projection[k], std::sqrt(due.squares)));
            }
        }
    }

    void aScanTakesTheSummariesThatWouldBeTakenAfterIt() {
        for (const auto [seed, dtype] : trialsOf(kSeeds)) {
            RandomOperands draw({}, seed);
            const int64_t rows = draw.between(1, 3), fed = draw.between(1, 40), heads = draw.between(1, 9);
            const Dims state{rows, heads, draw.between(1, 20), draw.between(1, 140)};
            const ScanInputs inputs{draw.dense(dtype, {rows, fed, heads, state[2]}),
                                    draw.dense(dtype, {rows, fed, heads}), draw.dense(dtype, {rows, fed, 1, state[3]}),
                                    draw.dense(dtype, {rows, fed, 1, state[3]})};
            const Ssm ssm{draw.dense(kFloat, {heads, 1}, -2, 0), draw.dense(kFloat, {heads}), {}, 0, HUGE_VAL};
            const Tensor before = draw.dense(kFloat, state), after = draw.dense(kFloat, state);
            std::vector<kernels::Summary> got(rows * heads), due(rows * heads);
            QVERIFY(cpu::scanAndSummarize(inputs, ssm, before, after, ops::clone(inputs.x), got.data()));
            kernels::cpu::summarize(
                {after.data<float>(), before.data<float>(), rows * heads, state[2] * state[3], heads}, due.data());
            QVERIFY(std::ranges::equal(got, due, [](const kernels::Summary& a, const kernels::Summary& b) {
                return a.digest == b.digest && a.previousDigest == b.previousDigest && a.squares == b.squares &&
                       a.changeSquares == b.changeSquares;
            }));
        }
    }

    void everyTaskRunsOnceAndAFailureIsPassedOn() {
        for (int64_t count = 1; count < 200; ++count) {
            std::vector<std::atomic<int>> runs(count);
            const auto task = [](const void* context, int64_t index) {
                ++const_cast<std::atomic<int>*>(static_cast<const std::atomic<int>*>(context))[index];
                if (index == 150) throw std::range_error("a task failed");
            };
            if (count > 150) {
                QVERIFY_THROWS_EXCEPTION(std::range_error, kernels::cpu::runTasks(count, task, runs.data()));
            } else {
                kernels::cpu::runTasks(count, task, runs.data());
            }
            QVERIFY(std::ranges::all_of(runs, [](const auto& times) { return times == 1; }));
        }
    }

    /// A caller that finds the pool busy works alone, and must get the very same bits.
    void twoCallersAtOnceGetWhatOneDoes() {
        for (int trial = 0; trial < 8; ++trial) {
            RandomOperands draw({}, 1);
            const Tensor x = draw.dense(kTypes[trial % 2], {trial / 2 % 2 == 0 ? 2 : 20, 500});
            const Matrix matrix{draw.dense(DType::BFloat16, {500, 500}).transposed(0, trial / 4)};
            const Tensor due = ops::clone(x);
            QVERIFY(cpu::linear(x, matrix, due));
            std::atomic<int> differences = 0;
            const auto repeat = [&] {
                for (int round = 0; round < 20; ++round) {
                    const Tensor got = ops::clone(x);
                    differences += cpu::linear(x, matrix, got) && trials::errorOf(got, due) == 0 ? 0 : 1;
                }
            };
            std::thread other(repeat);
            repeat();
            other.join();
            QCOMPARE(differences.load(), 0);
        }
    }
};

}  // namespace genscope::test

QTEST_GUILESS_MAIN(genscope::test::KernelsTest)
#include "kernels_test.moc"
