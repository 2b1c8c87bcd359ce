#include "kernels/summaries.h"

#include <nlohmann/json.hpp>

#include "core/base/json.h"
#include "core/engine/device/cuda_ops.h"
#include "tests/support/fixtures.h"

namespace genscope::test {

class SummariesTest : public QObject {
    Q_OBJECT

private Q_SLOTS:
    void theHostAndTheGpusLanesFollowTheFormulas() {
        for (const Json& due : readJsonFile(fixture("formulas/summaries.json"))) {
            const std::vector<float> values = due["values"];
            const kernels::SummaryJob job{values.data(), nullptr, 1, std::ssize(values), 1};
            kernels::Summary onHost{};
            kernels::cpu::summarize(job, &onHost);
            kernels::Summary inLanes{};
            const Dims shape{job.width};
            cuda::summarize({{{Tensor::borrow({}, DType::Float32, shape, values.data()), {}, job.width, 1, &inLanes}}});
            for (const kernels::Summary& summary : {onHost, inLanes}) {
                QCOMPARE(formatDigest(Digest{summary.digest}), due["digest"].get<std::string>());
                for (int k = 0; k < kernels::kProjections; ++k)
                    QVERIFY(std::abs(summary.projection[k] - due["projection"][k].get<double>()) < 1e-4);
            }
        }
    }
};

}  // namespace genscope::test

QTEST_GUILESS_MAIN(genscope::test::SummariesTest)
#include "summaries_test.moc"
