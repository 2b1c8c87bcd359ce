#include "core/io/embeddings.h"

#include <cmath>

#include "core/io/file_kind.h"
#include "tests/support/fixtures.h"

namespace genscope::test {

class EmbeddingsTest : public QObject {
    Q_OBJECT

    static constexpr int64_t kWidth = 32;

    static void addFilesIn(const char* folder) {
        QTest::addColumn<QString>("file");
        for (const auto& entry : std::filesystem::directory_iterator(fixture("embedding_files") / folder)) {
            QTest::newRow(entry.path().filename().c_str()) << entry.path().c_str();
        }
    }

    static FloatArray rowsIn(const Path& file, const std::optional<std::string>& key = {}) {
        return readEmbeddings({file, key}, kWidth).embeddings;
    }

    static FloatArray clean() { return rowsIn(fixture("embedding_files/clean.npy")); }

private Q_SLOTS:
    void everyFormGivesTheSameRows_data() { addFilesIn("same"); }
    void everyFormGivesTheSameRows() {
        QFETCH(const QString, file);
        QCOMPARE(clean().shape, (Shape{3, kWidth}));
        QCOMPARE(refusalOf([&] { rowsIn(file.toStdString()); }), "");
        QCOMPARE(rowsIn(file.toStdString()), clean());
    }

    void aPickleRunsNoCode() {
        QCOMPARE(rowsIn(fixture("embedding_files/same/code.pt")), clean());
        QVERIFY(!exists(fixture("embedding_files") / "code was run"));
    }

    void aVectorIsOneRow_data() { addFilesIn("vectors"); }
    void aVectorIsOneRow() {
        QFETCH(const QString, file);
        FloatArray first{{1, kWidth}, clean().values};
        first.values.resize(kWidth);
        QCOMPARE(rowsIn(file.toStdString()), first);
    }

    void nanAndInfinityLoad_data() { addFilesIn("non-finite"); }
    void nanAndInfinityLoad() {
        QFETCH(const QString, file);
        FloatArray rows = rowsIn(file.toStdString());
        FloatArray expected = clean();
        expected.values[2 * kWidth + 1] = -INFINITY;
        for (const int64_t at : {int64_t{0}, kWidth - 1}) {
            QVERIFY(std::isnan(rows.values[at]));
            rows.values[at] = expected.values[at];
        }
        QCOMPARE(rows, expected);
    }

    void aTransposeIsOfferedAndTaken_data() { addFilesIn("transposed"); }
    void aTransposeIsOfferedAndTaken() {
        QFETCH(const QString, file);
        std::vector<std::string> offered;
        try {
            rowsIn(file.toStdString());
        } catch (const AmbiguousEmbeddings& choice) {
            QVERIFY_HOLDS(QString::fromStdString(choice.cause()).toLower(), "transposed");
            offered = choice.keys;
        }
        QCOMPARE(offered.size(), 1);
        const auto source = EmbeddingSource::parse(file.toStdString() + ":" + offered[0]);
        QCOMPARE(readEmbeddings(source, kWidth).embeddings, clean());
    }

    void theListSaysWhichTensorsFit() {
        const auto listed = listTensors(fixture("embedding_files/transposed/keyed.npz"), kWidth);
        QCOMPARE(listed.size(), 3);
        QVERIFY_HOLDS(listed[0].whyUnfit.c_str(), "FILE:columns.T");
        QCOMPARE(listed[1].key, "columns.T");
        QCOMPARE(listed[1].shape, (Shape{1, 3, kWidth}));
        QCOMPARE(listed[1].whyUnfit, "");
        QCOMPARE(listed[2].typeName, "int64");
        QVERIFY_HOLDS(listed[2].whyUnfit.c_str(), "token ids");
    }

    void numbersBesideAModelAreNotTheModel() {
        const ScratchFolder folder;
        copy(Path(checkpoint("gpt2")), folder.path());
        copy(fixture("tokenizer_files/vocab-gpt2"), folder.path());
        for (const auto& entry : std::filesystem::directory_iterator(folder.path())) {
            if (entry.path().filename() != "answers.json") QCOMPARE(kindOfFile(entry.path()), FileKind::Model);
        }
        for (const char* name : {"savetxt.txt", "lists.json", "padded.csv"}) {
            copy(fixture("embedding_files/same") / name, folder.path());
            QCOMPARE(kindOfFile(folder.path() / name), FileKind::Embeddings);
        }
    }

    void aRefusalNamesFileAndCause_data() { addFilesIn("refused"); }
    void aRefusalNamesFileAndCause() {
        QFETCH(const QString, file);
        const QString refusal = refusalOf([&] { readEmbeddings({file.toStdString()}, kWidth); });
        QVERIFY2(refusal.startsWith(file + ": "), qPrintable(refusal));
        QVERIFY_HOLDS(refusal.mid(file.size()), file.section('-', -1).section('.', 0, 0));
    }
};

}  // namespace genscope::test

QTEST_GUILESS_MAIN(genscope::test::EmbeddingsTest)
#include "embeddings_test.moc"
