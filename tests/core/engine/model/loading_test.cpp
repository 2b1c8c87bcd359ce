#include <fstream>

#include <nlohmann/json.hpp>

#include "core/base/json.h"
#include "core/trace/describe.h"
#include "tests/support/fixtures.h"

namespace genscope::test {

class LoadingTest : public QObject {
    Q_OBJECT

    static QString refusalWith(const char* model, const Json& changes) {
        const ScratchFolder folder;
        copy(Path(checkpoint(model)), folder.path());
        Json config = readJsonFile(folder.path() / "config.json");
        config.merge_patch(changes);
        std::ofstream(folder.path() / "config.json") << config;
        return refusalOf([&] { loadModel(folder.path(), {}); });
    }

private Q_SLOTS:
    void whatWeCannotRunIsRefusedByName() {
        QVERIFY_HOLDS(refusalWith("llama", {{"model_type", "rwkv"}}), "rwkv");
        QVERIFY_HOLDS(refusalWith("llama", {{"model_type", "rwkv"}}), "engine cannot run (it runs gemma3");
        QVERIFY_HOLDS(refusalWith("llama", {{"hidden_act", "mish"}}), "mish");
        QVERIFY_HOLDS(refusalWith("llama", {{"rope_parameters", {{"rope_type", "longrope"}}}}), "longrope");
        QVERIFY_HOLDS(refusalWith("llama", {{"quantization_config", {{"quant_method", "awq"}}}}), "awq");
        QVERIFY_HOLDS(refusalWith("llama", {{"intermediate_size", 77}}), "77");
    }

    void aBadValueOfAnyKeyIsRefusedOrIgnored() {
        int refused = 0;
        for (const std::string& name : checkpointNames()) {
            const Json config = readJsonFile(Path(checkpoint(name)) / "config.json");
            const bool nests = config.contains("text_config");
            for (const auto& entry : (nests ? config["text_config"] : config).items()) {
                for (const Json& bad : {Json("nonsense"), Json(-3), Json(0)}) {
                    const Json change{{entry.key(), bad}};
                    refused +=
                        refusalWith(name.c_str(), nests ? Json{{"text_config", change}} : change).isEmpty() ? 0 : 1;
                }
            }
        }
        QVERIFY(refused > 500);
    }

    void bytesPerDeviceAreKnownBeforeLoading() {
        for (const std::string& name : checkpointNames()) {
            const LoadOptions options{"float32", {"cpu:0", "cpu:1"}, 2};
            QCOMPARE(weightsByDevice(inspectModel(checkpoint(name), options)),
                     weightsByDevice(loadModel(checkpoint(name), options)->info));
        }
    }

    void fp8WeightsStayEightBit() {
        const auto mlpBytes = [](const char* name) {
            return loadModel(checkpoint(name), {"float32"})->info.layers[1].weights[0].bytes;
        };
        constexpr int64_t kMatrixValues = int64_t{2} * 32 * 48;
        QCOMPARE(mlpBytes("nemotron-h") - mlpBytes("nemotron-h-fp8"), 3 * kMatrixValues);
    }

    void aModelThatWillNotFitIsRefusedWithTheFigures() {
        // A sparse file, so that four terabytes of embeddings take no disk.
        constexpr int64_t kVocabulary = int64_t{1} << 23;
        constexpr int64_t kWidth = int64_t{1} << 17;
        const ScratchFolder folder;
        Json header;
        int64_t size = 0;
        const auto add = [&](const std::string& name, const Shape& shape) {
            const int64_t begin = std::exchange(size, size + 4 * checkedCount(shape).value());
            header["model." + name + ".weight"] = {{"dtype", "F32"}, {"shape", shape}, {"data_offsets", {begin, size}}};
        };
        add("embed_tokens", {kVocabulary, kWidth});
        for (const char* norm : {"norm", "layers.0.input_layernorm", "layers.0.post_attention_layernorm"})
            add(norm, {kWidth});
        for (const char* in :
             {"self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj", "mlp.up_proj", "mlp.gate_proj"})
            add(std::string("layers.0.") + in, {8, kWidth});
        for (const char* out : {"self_attn.o_proj", "mlp.down_proj"}) add(std::string("layers.0.") + out, {kWidth, 8});
        const std::string text = header.dump();
        const auto length = static_cast<std::uint64_t>(text.size());
        replaceFile(folder.path() / "model.safetensors",
                    {{reinterpret_cast<const char*>(&length), sizeof length}, text});
        resize_file(folder.path() / "model.safetensors", sizeof length + length + size);
        const Json config{{"model_type", "llama"},  {"vocab_size", kVocabulary},  {"hidden_size", kWidth},
                          {"intermediate_size", 8}, {"num_hidden_layers", 1},     {"num_attention_heads", 1},
                          {"head_dim", 8},          {"tie_word_embeddings", true}};
        replaceFile(folder.path() / "config.json", {config.dump()});
        const QString refusal = refusalOf([&] { loadModel(folder.path(), {"float32", {"cpu:0"}}); });
        QVERIFY_HOLDS(refusal, "will not fit");
        QVERIFY_HOLDS(refusal, "4.4 TB");
    }

    void loadingCanBeCancelled() {
        QVERIFY_THROWS_EXCEPTION(Cancelled, loadModel("", {}, [](double share) {
                                     if (share > 0.5) throw Cancelled();
                                 }));
    }
};

}  // namespace genscope::test

QTEST_GUILESS_MAIN(genscope::test::LoadingTest)
#include "loading_test.moc"
