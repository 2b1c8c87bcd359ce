#include <numeric>
#include <random>

#include "core/charts/occupancy.h"
#include "tests/support/trace/checks.h"

namespace genscope::test {
namespace {

constexpr int64_t kBlockSize = 4;

/// A small serving engine with one attention layer and one recurrent one, whose steps are judged as they are taken.
class Engine {
public:
    struct Live {
        std::vector<int64_t> ids, blocks;
        int64_t past = 0;
        size_t told = 0;  // of its blocks, those that a step has named
    };

    Engine() { model_.layers = {{.mask = kFullAttention}, {.mask = kRecurrent}}; }

    /// `blocks` are those of a prefix hit.
    int64_t admit(const std::vector<int64_t>& ids, const std::vector<int64_t>& blocks = {}, std::uint64_t adapter = 0) {
        const auto id = static_cast<int64_t>(admitted_++);
        live[id] = {ids, blocks, std::ssize(blocks) * kBlockSize};
        arrived_.push_back({.id = id, .step = checker_.stepsSeen(), .prompts = {{ids}}});
        if (adapter != 0) arrived_.back().attachments = {{.digest = Digest{adapter}, .kind = "adapter"}};
        return id;
    }

    void release(int64_t id) {
        live.erase(id);
        released_.push_back(id);
    }

    /// Feeds at most `most` positions of each live request.
    void step(int64_t most = 100, const std::function<void(StepRecord&)>& spoil = {}) {
        StepRecord record;
        record.step = checker_.stepsSeen();
        record.rows = 1;
        record.origins = {""};
        record.chosen = {kNoToken};
        record.layers = {{.layer = 0, .mask = 0}, {.layer = 1}};
        record.masks = {{.kind = kFullAttention, .rows = 1, .keys = 1000}};
        record.pool = {{{.layers = {0}, .blockSize = kBlockSize}}, {{.layers = {1}}}, std::exchange(released_, {})};
        for (auto& [id, request] : live) feed(record, id, request, most);
        record.masks[0].queries = record.fed;
        record.ids.shape = {1, record.fed};
        if (spoil) spoil(record);
        occupancy.add(record);
        auto& now = holders.emplace_back();
        for (const auto& [id, request] : live) {
            for (const int64_t block : request.blocks) now[block].push_back(id);
        }
        checker_.add(std::make_shared<StepRecord>(record), model_, {}, std::exchange(arrived_, {}));
    }

    Verdict verdict() const { return checker_.verdict(); }
    QString message() const { return QString::fromStdString(messageOf(verdict().findings.at(0))); }

    std::map<int64_t, Live> live;
    std::vector<int64_t> free;  // given out before any new block
    Occupancy occupancy;
    std::vector<std::map<int64_t, std::vector<int64_t>>> holders;  // by step and block

private:
    static Digest stateAfter(const Live& request, int64_t length) {
        const auto add = [](std::uint64_t sum, int64_t id) { return (sum * 1000003) + id + 1; };
        return Digest{std::accumulate(request.ids.begin(), request.ids.begin() + length, std::uint64_t{0}, add)};
    }

    void feed(StepRecord& record, int64_t id, Live& request, int64_t most) {
        PagedKeys& keys = record.pool->keys[0];
        PagedStates& states = record.pool->states[0];
        const int64_t end = std::min(std::ssize(request.ids), request.past + most);
        while (std::ssize(request.blocks) * kBlockSize < end) {
            request.blocks.push_back(free.empty() ? blocksMade_++ : free.back());
            if (!free.empty()) free.pop_back();
        }
        const auto told = static_cast<int64_t>(std::exchange(request.told, request.blocks.size()));
        keys.changes.push_back(
            {std::ssize(record.sequences), told, {request.blocks.begin() + told, request.blocks.end()}});
        record.sequences.push_back(
            {.id = id, .request = id, .begin = record.fed, .fed = end - request.past, .past = request.past});
        states.slots.push_back(id);
        states.before.push_back(stateAfter(request, request.past));
        states.after.push_back(stateAfter(request, end));
        for (; request.past < end; ++request.past, ++record.fed) {
            record.ids.values.push_back(request.ids[request.past]);
            record.origins[0] += 'p';
            record.masks[0].runs.push_back({{0, request.past + 1}});
            keys.slots.push_back((request.blocks[request.past / kBlockSize] * kBlockSize) +
                                 (request.past % kBlockSize));
        }
        if (end == std::ssize(request.ids)) record.sequences.back().chosen = request.ids.emplace_back((end + id) % 50);
    }

    ModelInfo model_;
    Checker checker_;
    std::vector<Request> arrived_;
    std::vector<int64_t> released_;
    size_t admitted_ = 0;
    int64_t blocksMade_ = 0;
};

/// Admits, ends and steps requests at random, with prefix hits and reused blocks. At `spoilt` it gives out a block that
/// is in use. Returns whether it could.
bool serve(Engine& engine, std::uint64_t seed, int spoilt = -1) {
    std::mt19937_64 random(seed);
    bool wasSpoilt = false;
    for (int turn = 0; turn < 60; ++turn) {
        if (engine.live.size() > 3 && random() % 2 == 0 && !wasSpoilt) {
            const auto [id, ended] = *engine.live.begin();
            engine.release(id);
            for (const int64_t block : ended.blocks) {
                const auto holds = [&](const auto& other) {
                    return std::ranges::count(other.second.blocks, block) > 0;
                };
                if (std::ranges::none_of(engine.live, holds)) engine.free.push_back(block);
            }
        }
        std::vector<int64_t> ids, blocks;
        const Engine::Live* first = engine.live.empty() ? nullptr : &engine.live.begin()->second;
        if (first != nullptr && first->past >= kBlockSize && turn != spoilt && random() % 2 == 0) {
            ids.assign(first->ids.begin(), first->ids.begin() + kBlockSize);
            blocks = {first->blocks[0]};
        }
        std::generate_n(std::back_inserter(ids), 1 + (random() % 9), [&] { return 50 + (random() % 900); });
        if (turn == spoilt && first != nullptr) {
            engine.free.push_back(first->blocks[0]);
            wasSpoilt = true;
        }
        if (engine.live.size() < 6 || turn == spoilt) engine.admit(ids, blocks);
        engine.step(kBlockSize);
    }
    return wasSpoilt;
}

}  // namespace

class PoolTest : public QObject {
    Q_OBJECT

private Q_SLOTS:
    void aRightEngineIsClean() {
        for (std::uint64_t seed = 0; seed < 30; ++seed) {
            Engine engine;
            serve(engine, seed);
            QCOMPARE(summaryOf(engine.verdict()), "");
            QVERIFY(!engine.verdict().unchecked.contains("input-continuity"));
        }
    }

    void theOccupancyOfEachStepIsWhatTheEngineHeld() {
        constexpr int64_t kShared = -1;
        for (std::uint64_t seed = 0; seed < 10; ++seed) {
            Engine engine;
            serve(engine, seed);
            for (int64_t step = 0; step < std::ssize(engine.holders); ++step) {
                std::multimap<int64_t, int64_t> due, found;
                std::multiset<int64_t> requests, lanes, states;
                for (const auto& [block, ids] : engine.holders[step]) {
                    due.emplace(block, ids.size() > 1 ? kShared : ids[0]);
                    std::ranges::copy_if(ids, std::inserter(requests, requests.end()),
                                         [&](int64_t id) { return !requests.contains(id); });
                }
                for (const Lease& each : engine.occupancy.during({step, step + 1})) {
                    if (each.kind == Lease::Kind::Block) found.emplace(each.place, each.request);
                    if (each.kind == Lease::Kind::SharedBlock) found.emplace(each.place, kShared);
                    if (each.kind == Lease::Kind::Prefill) lanes.insert(each.place);
                    if (each.kind == Lease::Kind::State) states.insert(each.request);
                }
                QVERIFY(found == due);
                QVERIFY(lanes == requests && states == requests);
            }
        }
    }

    void aBlockThatIsGivenOutTwiceIsFoundAtThatStep() {
        for (int seed = 0; seed < 30; ++seed) {
            Engine engine;
            QVERIFY(serve(engine, seed, 10 + seed));
            QVERIFY_HOLDS(summaryOf(engine.verdict()), QString("slot-ownership@%1").arg(10 + seed));
            QCOMPARE(engine.verdict().findings[0].step, 10 + seed);
        }
    }

    void aFindingNamesBothRequestsTheBlockAndTheStep() {
        Engine engine;
        engine.admit({9});
        engine.admit({1, 2, 3, 4, 5});
        engine.step();
        engine.free = {1};
        engine.admit({7, 8});
        engine.step();
        QVERIFY_HOLDS(engine.message(),
                      "request 1 reads position 0 from block 1. Step 1 wrote that block for request 2");
        QCOMPARE(engine.verdict().findings[0].request, 1);
    }

    void aWrongPrefixHitSaysWhatItsKeyLeftOut_data() {
        QTest::addColumn<QList<int64_t>>("ids");
        QTest::addColumn<int64_t>("block");
        QTest::addColumn<int>("adapter");
        QTest::addColumn<QString>("cause");
        QTest::newRow("a later block") << QList<int64_t>{5, 6, 7, 8, 9} << int64_t{1} << 0 << "as its position 4";
        QTest::newRow("an adapter") << QList<int64_t>{1, 2, 3, 4, 9} << int64_t{0} << 7 << "another adapter";
        QTest::newRow("a reused block") << QList<int64_t>{1, 2, 9, 4, 9} << int64_t{0} << 0 << "from another token";
        QTest::newRow("a row") << QList<int64_t>{1, kNoToken, 3, 4, 9} << int64_t{0} << 0 << "has an embedding row";
    }

    void aWrongPrefixHitSaysWhatItsKeyLeftOut() {
        QFETCH(const QList<int64_t>, ids);
        QFETCH(const int64_t, block);
        QFETCH(const int, adapter);
        QFETCH(const QString, cause);
        Engine engine;
        const int64_t first = engine.admit({1, 2, 3, 4, 5, 6, 7, 8});
        engine.step();
        engine.release(first);
        engine.admit({ids.begin(), ids.end()}, {block}, adapter);
        engine.step();
        QCOMPARE(summaryOf(engine.verdict()), "input-continuity@1");
        QVERIFY_HOLDS(engine.message(), cause);
    }

    void aHitOnBlocksThatNoStepWroteIsNotJudged() {
        Engine engine;
        engine.admit({1, 2, 3, 4, 5}, {40});
        engine.step();
        QCOMPARE(summaryOf(engine.verdict()), "");
        QVERIFY(engine.verdict().unchecked.contains("input-continuity"));
        QVERIFY(engine.verdict().unchecked.contains("state-continuity"));
    }

    void aTableThatIsPointedAtAnothersBlockIsNamed() {
        Engine engine;
        engine.admit({1, 2, 3, 4});
        engine.admit({5, 6, 7, 8});
        engine.step();
        engine.step(1, [](StepRecord& record) { record.pool->keys[0].changes.push_back({1, 0, {0}}); });
        QVERIFY_HOLDS(engine.message(), "for request 0, which is another request. This step changed");
    }

    void aStepWhoseMaskWasNotReadIsNoAllClear() {
        Engine engine;
        engine.admit({1, 2, 3});
        engine.step();
        QVERIFY(!engine.verdict().unchecked.contains("slot-ownership"));
        engine.step(1, [](StepRecord& record) { record.layers[0].mask.reset(); });
        for (const char* rule : {"mask-causality", "input-continuity", "slot-ownership"})
            QVERIFY2(engine.verdict().unchecked.contains(rule), rule);
    }

    void aMistakeAtADecodeStepIsNamed_data() {
        using Spoil = std::function<void(PoolRecord&)>;
        QTest::addColumn<Spoil>("spoil");
        QTest::addColumn<QString>("found");
        QTest::addColumn<QString>("says");
        QTest::newRow("slot") << Spoil([](PoolRecord& pool) { pool.keys[0].slots[1] = 41; }) << "slot-ownership@1"
                              << "stored in slot 1 of block 10";
        QTest::newRow("cleared") << Spoil([](PoolRecord& pool) { pool.keys[0].copies = {{.to = 0}}; })
                                 << "slot-ownership@1" << "has been cleared";
        QTest::newRow("swapped") << Spoil([](PoolRecord& pool) { std::ranges::reverse(pool.states[0].before); })
                                 << "state-continuity@1" << "the state that step 0 left for request 1";
        QTest::newRow("zero") << Spoil([](PoolRecord& pool) { pool.states[0].before[1] = Digest{}; })
                              << "state-continuity@1" << "request 1 starts from a zero state";
    }

    void aMistakeAtADecodeStepIsNamed() {
        QFETCH(const std::function<void(PoolRecord&)>, spoil);
        QFETCH(const QString, found);
        QFETCH(const QString, says);
        Engine engine;
        engine.admit({1, 2, 3});
        engine.admit({4, 5});
        engine.step();
        engine.step(1, [&](StepRecord& record) { spoil(*record.pool); });
        QCOMPARE(summaryOf(engine.verdict()), found);
        QVERIFY_HOLDS(engine.message(), says);
    }

    void aNewRequestStartsFromNoState() {
        Engine engine;
        Digest left{};
        engine.admit({1, 2, 3});
        engine.step(9, [&](StepRecord& record) { left = record.pool->states[0].after[0]; });
        engine.release(0);
        engine.admit({7});
        engine.step(9, [&](StepRecord& record) { record.pool->states[0].before[0] = left; });
        QCOMPARE(summaryOf(engine.verdict()), "state-continuity@1");
        QVERIFY_HOLDS(engine.message(), "the state that step 0 left for request 0, after 3 positions");
    }

    void anEngineThatFeedsAnotherTokenThanItChoseIsNamed() {
        Engine engine;
        engine.admit({1, 2, 3});
        engine.admit({4, 5});
        engine.step();
        engine.step(1, [](StepRecord& record) {
            std::ranges::reverse(record.ids.values);
            record.ids.values[0] += 1;
        });
        QVERIFY_HOLDS(summaryOf(engine.verdict()), "input-continuity@1");
    }
};

}  // namespace genscope::test

QTEST_APPLESS_MAIN(genscope::test::PoolTest)
#include "pool_test.moc"
