#include <QStringEncoder>

#include "core/base/strings.h"
#include "core/base/text_encoding.h"
#include "tests/support/trace/checks.h"

namespace genscope::test {

using namespace std::string_view_literals;

class TextTest : public QObject {
    Q_OBJECT

private Q_SLOTS:
    void theMarkSaysTheEncoding() {
        for (const auto encoding : {QStringEncoder::Utf8, QStringEncoder::Utf16LE, QStringEncoder::Utf16BE,
                                    QStringEncoder::Utf32LE, QStringEncoder::Utf32BE}) {
            for (const std::string_view text : {"1"sv, "埋é\r\n😀"sv, "a\0b"sv}) {
                QStringEncoder encode(encoding, QStringEncoder::Flag::WriteBom);
                const QByteArray bytes = encode(QString::fromUtf8(text));
                QCOMPARE(decodeText(bytes.toStdString(), "file"), text);
            }
        }
    }

    void otherBytesStayAsTheyAre() {
        for (const std::string_view bytes : {"", "1", "caf\xE9,0.5", "\xEF,0.5"})
            QCOMPARE(decodeText(bytes, "file"), bytes);
    }

    /// The example of the Unicode Standard's table 3-8, then a surrogate and a character cut short.
    void brokenCharactersAreReplacedAsPythonDoes() {
        QCOMPARE(toUtf8Lossy("\x61\xF1\x80\x80\xE1\x80\xC2\x62\x80\x63\x80\xBF\x64"), "a���b�c��d");
        QCOMPARE(toUtf8Lossy("\"\\\n\xED\xA0\x80é\xF0\x9F\x98"), "\"\\\n���é�");
    }

    void whatCannotBeSeenIsEscaped() {
        QCOMPARE(printable("é\xE9,\x1B\x7F\u0085\u2028\uFEFF😀"), R"(é\xe9,\x1b\x7f\xc2\x85\u2028\ufeff😀)");
    }
};

}  // namespace genscope::test

QTEST_GUILESS_MAIN(genscope::test::TextTest)
#include "text_test.moc"
