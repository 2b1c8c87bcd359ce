#include <cstdlib>

#include "core/engine/device/ops.h"
#include "tests/support/fixtures.h"

namespace {
thread_local int64_t allocations = 0;
}

void* operator new(size_t bytes) {
    ++allocations;
    if (void* memory = std::malloc(bytes)) return memory;
    throw std::bad_alloc();
}
void operator delete(void* memory) noexcept {
    std::free(memory);
}
void operator delete(void* memory, size_t) noexcept {
    std::free(memory);
}

namespace genscope::test {
namespace {

Loop decoding(const QString& name, const LoadOptions& load) {
    Loop loop(loadModel(checkpoint(name.toStdString()), load),
              {.cache = "static", .maxNewTokens = 20, .ignoreEos = true});
    loop.append({{.ids = {3, 9, 4, 7, 5, 8, 6, 2, 9, 3, 4, 7}}});
    for (int step = 0; step < 4; ++step) loop.step({}, {});
    return loop;
}

template <typename Work>
int64_t allocationsOf(Work work) {
    const int64_t before = allocations;
    work();
    return allocations - before;
}

void countAllocations(Loop loop) {
    std::vector<int64_t> atStart, atEnd;  // of each layer
    atStart.reserve(100);
    atEnd.reserve(100);
    const Loop::Hooks hooks{.progress = [&](double) { atStart.push_back(allocations); },
                            .probe = {[&](int64_t, const Tensor&) { atEnd.push_back(allocations); }}};
    const StepRecord record = loop.step({}, hooks).record;
    // The first layer also lists the hidden states.
    for (size_t layer = 1; layer < record.layers.size(); ++layer) {
        const int64_t ofRecord = allocationsOf([&] { return record.layers[layer].shards; });
        QVERIFY2(atEnd[layer] - atStart[layer] <= ofRecord, qPrintable(QString("layer %1: %2 for a record of %3")
                                                                           .arg(layer)
                                                                           .arg(atEnd[layer] - atStart[layer])
                                                                           .arg(ofRecord)));
    }
}

}  // namespace

/// What a decode step costs besides its arithmetic, counted and not timed.
class StepCostTest : public QObject {
    Q_OBJECT

private Q_SLOTS:
    void theLayersAllocateNothingButTheirRecords_data() { addFamilies(); }
    void theLayersAllocateNothingButTheirRecords() {
        QFETCH(const QString, name);
        for (const char* dtype : {"float32", "bfloat16", "float16"})
            countAllocations(decoding(name, {dtype, {"cpu:0"}}));
    }

    void aDeviceIsReadOnceAndOnceMoreForEachRouter_data() { addFamilies(); }
    void aDeviceIsReadOnceAndOnceMoreForEachRouter() {
        QFETCH(const QString, name);
        Loop loop = decoding(name, {"float32", {"cpu:1"}});
        int64_t routers = 0;
        for (const LayerInfo& layer : loop.model().info.layers)
            routers += std::ranges::count(layer.blocks, "moe", &ModuleInfo::kind);
        const int64_t before = ops::copiesToHost();
        QVERIFY(!loop.step({}, {}).record.failed);
        QCOMPARE(ops::copiesToHost() - before, 1 + routers);
    }
};

}  // namespace genscope::test

QTEST_GUILESS_MAIN(genscope::test::StepCostTest)
#include "step_cost_test.moc"
