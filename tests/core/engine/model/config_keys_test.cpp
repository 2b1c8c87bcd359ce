#include "core/io/safetensors.h"
#include "tests/support/fixtures.h"

namespace genscope::test {

/// With any one key of a family's config class changed, the engine gives transformers' logits or refuses the key.
class ConfigKeysTest : public QObject {
    Q_OBJECT

    StoredTensors answers_ = readSafetensors(MappedFile(fixture("config_keys/answers.safetensors")));

private Q_SLOTS:
    void aKeyIsHonouredHarmlessOrRefused_data() {
        QTest::addColumn<QString>("name");
        for (const auto& entry : answers_) {
            if (entry.first != "ids") QTest::newRow(entry.first.c_str()) << entry.first.c_str();
        }
    }

    void aKeyIsHonouredHarmlessOrRefused() {
        static const QStringList kRefused{
            "add_cross_attention",       "attn_logit_softcapping",   "is_causal",
            "is_encoder_decoder",        "per_layer_config",         "use_bidirectional_attention",
            "nemotron-h attention_bias", "nemotron-h sliding_window"};
        QFETCH(const QString, name);
        const QString key = name.section(' ', 1);
        const Path folder = fixture("config_keys") / name.toStdString();
        if (kRefused.contains(name) || kRefused.contains(key.section('.', -1))) {
            QVERIFY_THROWS_EXCEPTION(Unsupported, inspectModel(folder, {}));
            QVERIFY_HOLDS(refusalOf([&] { inspectModel(folder, {}); }), "config.json: " + key + " is ");
            return;
        }
        Segment prompt{.kind = Segment::Kind::Ids};
        for (const float id : answers_.at("ids").toFloats()) prompt.ids.push_back(static_cast<int64_t>(id));
        Session session(loadModel(folder, {}), {}, std::nullopt);
        session.loop().append({prompt});
        const std::vector<float> expected = answers_.at(name.toStdString()).toFloats();
        const std::vector<float> logits = session.step().logits;
        QCOMPARE(logits.size(), expected.size());
        QCOMPARE_LT(largestDifference(logits, expected), 1e-3F);
    }
};

}  // namespace genscope::test

QTEST_GUILESS_MAIN(genscope::test::ConfigKeysTest)
#include "config_keys_test.moc"
