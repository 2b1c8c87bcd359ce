#include "core/trace/held_tensor.h"

#include <cmath>
#include <random>

#include "tests/support/fixtures.h"

namespace genscope::test {

class HeldTensorTest : public QObject {
    Q_OBJECT

private Q_SLOTS:
    /// So that neither a NaN nor an outlier is lost at any zoom.
    void eachCellOfAWindowIsTheExtremeOfItsValues() {
        std::mt19937 random(1);
        const auto below = [&](int64_t end) { return static_cast<int64_t>(random() % end); };
        for (int round = 0; round < 300; ++round) {
            FloatArray array{{1 + below(4), 1 + below(9), 1 + below(40)}};
            for (int64_t at = 0; at < checkedCount(array.shape); ++at)
                array.values.push_back(below(200) == 0 ? NAN : std::normal_distribution<float>()(random));
            TensorWindow window;
            for (const int64_t size : array.shape) {
                const int64_t begin = below(size);
                window.push_back({{begin, begin + 1 + below(size - begin)}, 1 + below(size)});
            }
            std::vector<float> due(window[0].size() * window[1].size() * window[2].size());
            const Shape strides = rowMajorStrides(array.shape);
            for (int64_t at = 0; at < std::ssize(array.values); ++at) {
                int64_t cell = 0;
                bool isInside = true;
                for (size_t axis = 0; axis < window.size(); ++axis) {
                    const int64_t index = at / strides[axis] % array.shape[axis];
                    isInside = isInside && window[axis].range.contains(index);
                    cell = (cell * window[axis].size()) + ((index - window[axis].range.begin) / window[axis].pool);
                }
                const float value = array.values[at];
                if (isInside && (std::isnan(value) || std::abs(value) > std::abs(due[cell]))) due[cell] = value;
            }
            QVERIFY(std::ranges::equal(HeldTensor(array).read(window).values, due,
                                       [](float a, float b) { return a == b || (std::isnan(a) && std::isnan(b)); }));
        }
    }

    void aWindowBeyondTheTensorIsRefused() {
        const HeldTensor tensor(FloatArray{{2}, {1, 2}});
        for (const TensorWindow& window : {TensorWindow{{{1, 3}}}, {{{-1, 1}}}, {{{0, 2}, 0}}, {}})
            QVERIFY_HOLDS(refusalOf([&] { tensor.read(window); }), "within the tensor");
    }
};

}  // namespace genscope::test

QTEST_GUILESS_MAIN(genscope::test::HeldTensorTest)
#include "held_tensor_test.moc"
