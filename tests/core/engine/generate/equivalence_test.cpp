#include <random>

#include <fmt/format.h>

#include "core/engine/generate/reference.h"
#include "core/engine/generate/restart.h"
#include "tests/support/fixtures.h"

namespace genscope::test {
namespace {

/// Feeds the answers' sequences in a random mix of ways. Each choice is forced to be the sequence's next token.
class Walk {
public:
    Walk(const std::string& name, const char* dtype, unsigned seed)
        : answers_(name), random_(seed), rows_(draw(1, 3)), firstRow_(draw(0, 3 - rows_)) {
        using Plan = std::map<std::string, std::string>;
        const std::vector<LoadOptions> placements{
            {dtype, {"cpu:0"}},
            {dtype, {"cpu:0", "cpu:1"}},
            {dtype, {"cpu:0", "cpu:1"}, 2},
            {dtype, {"cpu:0", "cpu:1", "cpu:2", "cpu:3"}, 4},
            {dtype,
             {"cpu:0", "cpu:1", "cpu:2", "cpu:3"},
             2,
             Plan{{"up_proj", "colwise"}, {"down_proj", "rowwise"}, {"out_proj", "colwise_rep"}}},
            {dtype,
             {"cpu:0", "cpu:1"},
             2,
             Plan{
                 {"q_proj", "colwise"}, {"k_proj", "colwise_rep"}, {"o_proj", "rowwise"}, {"lm_head", "colwise_rep"}}}};
        model = loadModel(checkpoint(name), placements[seed % placements.size()]);
        options_.cache = std::vector<std::string>{"dynamic", "static", "none"}[draw(0, 2)];
        if (draw(0, 1) == 1) options_.prefillChunk = draw(1, 7);
        session_ = std::make_unique<Session>(model, options_, path, draw(0, 2) * 20000);
        for (int64_t row = 0; row < rows_; ++row) inject(row, draw(1, 9));
    }

    /// Returns the largest error of a logit.
    float toTheEnd() {
        float worst = 0;
        for (int restarts = 0; sequence().length() < answers_.length();) {
            worst = std::max(worst, step());
            const int64_t room = answers_.length() - sequence().length();
            if (draw(0, 5) == 0 && room > 1) inject(draw(0, rows_ - 1), draw(1, std::min<int64_t>(room - 1, 5)));
            if (draw(0, 9) == 0 && restarts++ < 2) restart();
        }
        return worst;
    }

    TraceReader trace() const { return TraceReader(path, session_->place().branch); }

    ScratchFolder folder;
    Path path = folder.path() / "0.gstrace";
    std::shared_ptr<const LoadedModel> model;

private:
    int64_t draw(int64_t least, int64_t most) { return least + static_cast<int64_t>(random_() % (most - least + 1)); }
    const Sequence& sequence() const { return session_->loop().state().sequence; }

    void inject(int64_t row, int64_t count) {
        for (int64_t at = row < sequence().rows() ? std::ssize(sequence().row(row)) : 0, end = at + count; at < end;) {
            const Range piece{at, draw(at + 1, end)};
            const bool embeds = answers_.id(firstRow_ + row, at) == kNoToken || draw(0, 2) == 0;
            session_->loop().append({embeds ? answers_.embeddings(firstRow_ + row, piece, row)
                                            : answers_.ids(firstRow_ + row, piece, row)});
            at = piece.end;
        }
    }

    float step() {
        Tampering forced;
        std::vector<int64_t> lengths;
        for (int64_t row = 0; row < rows_; ++row) {
            lengths.push_back(std::ssize(sequence().row(row)));
            forced.edits.emplace_back(
                fmt::format("choose row={} token={}", row, answers_.id(firstRow_ + row, lengths.back())));
        }
        const StepResult result = session_->step(forced);
        if (result.record.error) throw std::runtime_error(result.record.error->message);
        float worst = 0;
        const size_t vocabulary = result.logits.size() / rows_;
        for (int64_t row = 0; row < rows_ && result.record.choseAny(); ++row) {
            worst = std::max(worst, largestDifference(std::span(result.logits).subspan(row * vocabulary, vocabulary),
                                                      answers_.logits(firstRow_ + row, lengths[row] - 1)));
        }
        return worst;
    }

    void restart() {
        const int64_t last = draw(0, session_->place().step);
        if (draw(0, 1) == 0) return session_->goTo({session_->place().branch, last});
        const TraceReader old = trace();
        path.concat("+");
        auto next = std::make_unique<Session>(model, options_, path);
        replayInto(*next, old, last);
        session_ = std::move(next);
    }

    Answers answers_;
    std::mt19937 random_;
    int64_t rows_;
    int64_t firstRow_;
    RunOptions options_{.maxNewTokens = 40, .ignoreEos = true};
    std::unique_ptr<Session> session_;
};

}  // namespace

class EquivalenceTest : public QObject {
    Q_OBJECT

private Q_SLOTS:
    void anyMixGivesTheCacheFreeLogitsAndNoFinding_data() { addFamilies(); }
    void anyMixGivesTheCacheFreeLogitsAndNoFinding() {
        QFETCH(const QString, name);
        for (unsigned seed = 0; seed < 12; ++seed) {
            Walk walk(name.toStdString(), "float32", seed);
            const float error = walk.toTheEnd();
            QVERIFY2(error < 1e-3, qPrintable(QString("seed %1 is off by %2").arg(seed).arg(error)));
            QCOMPARE(summaryOf(checkTrace(walk.trace(), measureAgainstReference(walk.trace(), walk.model))), "");
            QVERIFY(!reproduce(walk.trace(), walk.model).first);
        }
    }

    void halfPrecisionRaisesNoAlarm_data() { addFamilies(); }
    void halfPrecisionRaisesNoAlarm() {
        QFETCH(const QString, name);
        for (unsigned seed = 0; seed < 12; ++seed) {
            const char* dtype = seed < 6 ? "bfloat16" : "float16";
            Walk walk(name.toStdString(), dtype, seed);
            const float error = walk.toTheEnd();
            // A near tie sends a token to another expert, so only dense models have a bound.
            const bool hasExperts = name.contains("moe") || name.contains("latent");
            QVERIFY2(hasExperts || error < (seed < 6 ? 1 : 0.15),
                     qPrintable(QString("seed %1 is off by %2").arg(seed).arg(error)));
            const auto plain = loadModel(checkpoint(name.toStdString()), {dtype, {"cpu:0"}});
            QCOMPARE(summaryOf(checkTrace(walk.trace(), measureAgainstReference(walk.trace(), plain))), "");
        }
    }
};

}  // namespace genscope::test

QTEST_GUILESS_MAIN(genscope::test::EquivalenceTest)
#include "equivalence_test.moc"
