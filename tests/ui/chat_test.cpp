#include <fstream>

#include "core/io/model_folder.h"
#include "tests/ui/driver.h"
#include "ui/widgets/plot_library.h"
#include "ui/widgets/typing_field.h"
#include "ui/window/options_dialog.h"

namespace genscope::test {
namespace {

/// The built-in model, with one more file or another in the place of its own.
Path demoWith(const Driver& user, const char* file, const char* text) {
    const Path model = user.folder.path() / "model";
    copy(demoModelFolder(), model);
    remove(model / file);
    std::ofstream(model / file) << text;
    return model;
}

Path chatModel(const Driver& user) {
    return demoWith(user, "chat_template.jinja",
                    "{% for turn in messages %}({{ turn.role }}){{ turn.content }}<|end|>{% endfor %}"
                    "{% if add_generation_prompt %}(assistant){% endif %}");
}

QString listed(Driver& user) {
    const auto* list = user.in<QListWidget>("input");
    QStringList lines;
    for (int line = 0; line < list->count(); ++line) lines << list->item(line)->text();
    return lines.join('|');
}

/// With a star for each embedding row.
QString textFed(Driver& user) {
    const StepRecord& step = *user.moment().record;
    std::string text;
    for (int64_t index = 0; index < step.fed; ++index)
        text += user.moment().trace->piece(0, step.idAt(0, index)).value_or("*");
    return QString::fromStdString(text);
}

}  // namespace

/// Chat turns, generation_config.json, and the field in which input is typed.
class ChatTest : public QObject {
    Q_OBJECT

private Q_SLOTS:
    void turnsGoThroughTheTemplateOnceAndAFurtherOneFollowsTheReply() {
        Driver user;
        QVERIFY(!user.window.findChild<QComboBox*>("role")->isVisible());
        user.drop({chatModel(user)});
        user.press(Qt::CTRL | Qt::Key_L);
        QTest::keyClicks(user.window.focusWidget(), "Who <b>is");
        user.press(Qt::SHIFT | Qt::Key_Return);
        user.type("this?");
        user.drop({demoModelFolder() / "sea.npy"});
        user.pick("role", "System");
        user.type("Be kind.");
        const QString turns = R"(system: "Be kind."|user: "Who <b>is\nthis?"|user: sea.npy (1 row))";
        const QString opening = "(system)Be kind.<|end|>(user)Who <b>is\nthis?*<|end|>(assistant)";
        QCOMPARE(listed(user), turns);
        user.press(Qt::Key_F10);
        QCOMPARE(textFed(user), opening);

        user.trigger("reset");
        QCOMPARE(listed(user), turns);
        user.press(Qt::Key_F10);
        QCOMPARE(textFed(user), opening);
        user.trigger("back");
        user.trigger("branch");
        QCOMPARE(textFed(user), opening);

        user.press(Qt::Key_F10);
        const QString last = QString::fromStdString(*user.moment().trace->piece(0, user.moment().record->chosen[0]));
        user.type("Why?");
        user.press(Qt::Key_F10);
        QCOMPARE(textFed(user), last + "<|end|>(user)Why?<|end|>(assistant)");
        QCOMPARE(summaryOf(*user.moment().verdict), "");
        QVERIFY_HOLDS(user.banner(), "The embeddings have been fed.");
    }

    void withoutAPythonTheTurnsKeepWaiting() {
        Driver user;
        user.window.debugger().setPython("/absent/python");
        user.drop({chatModel(user)});
        user.type("Why?");
        user.press(Qt::Key_F10);
        QVERIFY_HOLDS(user.banner(), "/absent/python");
        QCOMPARE(listed(user), R"(user: "Why?")");
        user.drop({demoModelFolder()});
        QCOMPARE(listed(user), R"("Why?")");
    }

    void theModelsSettingsAreOffered() {
        Driver user;
        const auto* notice = user.window.findChild<QWidget*>("settingsNotice");
        QVERIFY(!notice->isVisible());
        const Path model =
            demoWith(user, "generation_config.json",
                     R"({"do_sample": true, "top_p": 0.9125, "repetition_penalty": 1.1, "typical_p": 0.1})");
        const RunOptions due{.sampling = {.temperature = 1, .topK = 50, .topP = 0.9125, .repetitionPenalty = 1.1}};
        user.drop({model});
        QVERIFY(notice->isVisible());

        const ui::OptionsDialog dialog({}, {}, nullptr, model);
        const auto* status = dialog.findChild<QLabel*>("settingsStatus");
        QVERIFY_HOLDS(status->text(), "Not in use: do_sample=true");
        dialog.findChild<QPushButton*>("useSettings")->click();
        QCOMPARE(dialog.run(), due);
        QCOMPARE(status->text(), "Its settings are filled in above. genscope cannot apply typical_p=0.1.");

        notice->findChild<QToolButton*>()->click();
        user.settle();
        QCOMPARE(user.window.debugger().runOptions(), due);
        QVERIFY(!notice->isVisible());
        QVERIFY_HOLDS(user.news(), "typical_p=0.1");
    }

    void noFieldSwallowsAShortcut() {
        Driver user;
        user.drop({demoModelFolder() / "space.npy"});
        auto* typed = user.in<ui::TypingField>("input");
        typed->setPlainText("some words");
        for (QWidget* field : std::initializer_list<QWidget*>{typed, user.window.findChild<QWidget*>("factor")}) {
            field->setFocus();
            user.press(Qt::Key_Home);
            QVERIFY(field->hasFocus());
            for (const QAction* action : user.window.findChildren<QAction*>()) {
                if (action->shortcutContext() != Qt::ApplicationShortcut || action->shortcut().isEmpty()) continue;
                const QKeyCombination key = action->shortcut()[0];
                QKeyEvent claim(QEvent::ShortcutOverride, key.key(), key.keyboardModifiers());
                claim.ignore();
                QApplication::sendEvent(field, &claim);
                QVERIFY2(!claim.isAccepted(), qPrintable(action->text()));
            }
        }
        typed->setFocus();
        user.onFileDialog(demoModelFolder() / "sea.npy");
        user.press(Qt::CTRL | Qt::Key_E);
        QCOMPARE(user.window.debugger().inputs().entries().size(), 2);
        QCOMPARE(typed->text(), "some words");
    }
};

}  // namespace genscope::test

QTEST_MAIN(genscope::test::ChatTest)
#include "chat_test.moc"
