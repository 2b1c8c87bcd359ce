#include "core/io/embeddings.h"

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

private Q_SLOTS:
    void everyFormGivesTheSameRows_data() { addFilesIn("same"); }
    void everyFormGivesTheSameRows() {
        QFETCH(const QString, file);
        const FloatArray clean = readEmbeddings({fixture("embedding_files/clean.npy")}, kWidth).embeddings;
        QCOMPARE(clean.shape, (Shape{3, kWidth}));
        QCOMPARE(readEmbeddings({file.toStdString()}, kWidth).embeddings, clean);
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
