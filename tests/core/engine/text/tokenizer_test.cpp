#include <nlohmann/json.hpp>

#include "core/base/json.h"
#include "core/base/mapped_file.h"
#include "tests/support/fixtures.h"

namespace genscope::test {

class TokenizerTest : public QObject {
    Q_OBJECT

private Q_SLOTS:
    void agreesWithHuggingFace_data() {
        QTest::addColumn<QString>("style");
        for (const auto& entry : std::filesystem::directory_iterator(fixture("tokenizer_files")))
            QTest::newRow(entry.path().filename().c_str()) << entry.path().filename().c_str();
    }

    void agreesWithHuggingFace() {
        QFETCH(const QString, style);
        const Path folder = fixture("tokenizer_files/" + style.toStdString());
        const Tokenizer tokenizer = loadTokenizer(folder);
        const Json answers = readJsonFile(folder / "answers.json");
        for (const Json& given : answers["encoded"]) {
            const std::string text = given["text"];
            QVERIFY2(Json(tokenizer.encode(text, true)) == given["ids"], given.dump().c_str());
        }
        for (const Json& given : answers["decoded"]) {
            QVERIFY2(tokenizer.decode(given["ids"].get<std::vector<int64_t>>()) == given["text"].get<std::string>(),
                     given.dump().c_str());
        }
    }

    void aComponentThatWeLackIsNamed() {
        Json spec = readJsonFile(fixture("tokenizer_files/gpt2/tokenizer.json"));
        spec["model"]["type"] = "Unigram";
        const ScratchFolder folder;
        replaceFile(folder.path() / "tokenizer.json", {spec.dump()});
        QVERIFY_HOLDS(refusalOf([&] { loadTokenizer(folder.path()); }), "Unigram");
    }

    void aPatternCannotSplitACharacter() {
        Json spec = readJsonFile(fixture("tokenizer_files/pattern/tokenizer.json"));
        spec["pre_tokenizer"]["pretokenizers"][0]["pattern"]["Regex"] = R"(\C)";
        const ScratchFolder folder;
        replaceFile(folder.path() / "tokenizer.json", {spec.dump()});
        QVERIFY_HOLDS(refusalOf([&] { loadTokenizer(folder.path()); }), "is invalid");
    }

    void badSettingsAreBlamedOnTheirFile() {
        const ScratchFolder folder;
        copy(fixture("tokenizer_files/gpt2"), folder.path());
        for (const char* settings : {R"({"tokenizer_class": 3})", R"({"eos_token": {}})", R"({"eos_token": [1]})",
                                     R"({"added_tokens_decoder": {"one": {"content": "a"}}})"}) {
            replaceFile(folder.path() / "tokenizer_config.json", {settings});
            QVERIFY_HOLDS(refusalOf([&] { loadTokenizer(folder.path()); }), "tokenizer_config.json: ");
        }
    }

    void mergesMayHaveAnyLineEnding() {
        const Path clean = fixture("tokenizer_files/vocab-gpt2");
        const ScratchFolder folder;
        copy(clean, folder.path());
        for (const char* ending : {"\r\n", "\r"}) {
            QByteArray merges = QByteArray::fromStdString(std::string(MappedFile(clean / "merges.txt").bytes()));
            replaceFile(folder.path() / "merges.txt", {merges.replace('\n', ending).toStdString()});
            QCOMPARE(loadTokenizer(folder.path()).encode("the cat", true),
                     loadTokenizer(clean).encode("the cat", true));
        }
    }

    void aVocabularyOfAnotherClassIsNamed() {
        const ScratchFolder folder;
        copy(fixture("tokenizer_files/vocab-gpt2"), folder.path());
        replaceFile(folder.path() / "tokenizer_config.json", {R"({"tokenizer_class": "RobertaTokenizer"})"});
        QVERIFY_HOLDS(refusalOf([&] { loadTokenizer(folder.path()); }), "RobertaTokenizer");
    }
};

}  // namespace genscope::test

QTEST_GUILESS_MAIN(genscope::test::TokenizerTest)
#include "tokenizer_test.moc"
