#include <QAbstractButton>
#include <QClipboard>
#include <QComboBox>
#include <QDockWidget>
#include <QLineEdit>
#include <QMenuBar>
#include <QPlainTextEdit>
#include <QScrollArea>
#include <QScrollBar>
#include <QTextBrowser>
#include <QTreeWidget>

#include "core/io/model_folder.h"
#include "tests/ui/driver.h"
#include "ui/panels/token_strip.h"
#include "ui/state/lessons.h"
#include "ui/widgets/banner.h"
#include "ui/widgets/timeline.h"
#include "ui/window/docks.h"

namespace genscope::test {
namespace {

QStringList panelsOnView(Driver& user) {
    QStringList names;
    for (const QDockWidget* holder : user.window.findChild<ui::Docks*>()->all()) {
        // A dock behind another's tab counts as visible, but is moved out of sight.
        if (holder->isVisible() && holder->geometry().right() > 0) names << holder->widget()->objectName();
    }
    return names;
}

void runCommand(Driver& user, const QString& words) {
    user.onDialog([words](QDialog& dialog) {
        auto* field = dialog.findChild<QLineEdit*>("command");
        QTest::keyClicks(field, words);
        QTest::keyClick(field, Qt::Key_Return);
    });
    user.press(Qt::CTRL | Qt::SHIFT | Qt::Key_P);
}

}  // namespace

/// The layout, the text, the timeline, and the ways to a command.
class WorkspaceTest : public QObject {
    Q_OBJECT

private Q_SLOTS:
    void theLayoutFollowsTheModelAndTheTask() {
        Driver user;
        const auto* docks = user.window.findChild<ui::Docks*>();
        for (int round = 0; round < 2; ++round) {
            QVERIFY(panelsOnView(user).contains("state"));
            user.drop({checkpoint("llama")});
            QVERIFY(!docks->isInWorkspace("state"));
            QVERIFY(!panelsOnView(user).contains("placement"));
            user.pick("devices", "split");
            QVERIFY(panelsOnView(user).contains("placement"));
            user.pick("devices", "automatic");
            user.drop({ui::serverLesson().trace});
            QCOMPARE(docks->workspace(), ui::Workspace::Serve);
            user.window.debugger().openModel("");
            user.settle();
            QVERIFY(!docks->isInWorkspace("lanes"));
        }
    }

    void everyWorkspaceFitsALaptopAndEveryPanelCanBeMaximised() {
        Driver user;
        user.press(Qt::Key_F10, 2);
        std::map<QString, QStringList> first;
        for (size_t visit = 0; visit < 2 * ui::kWorkspaceNames.size(); ++visit) {
            const QString name = ui::kWorkspaceNames.at(visit % ui::kWorkspaceNames.size());
            user.trigger(qPrintable(name.toLower() + "Workspace"));
            first.emplace(name, panelsOnView(user));
            user.press(Qt::CTRL | Qt::SHIFT | Qt::Key_M, 2);
            QCOMPARE(panelsOnView(user), first[name]);
            const auto* room = user.window.centralWidget()->findChild<QScrollArea*>({}, Qt::FindDirectChildrenOnly);
            QVERIFY2(room->horizontalScrollBar()->maximum() + room->verticalScrollBar()->maximum() == 0,
                     qPrintable(name));
        }
        QCOMPARE(user.window.size(), QSize(1366, 740));
        user.trigger("generateWorkspace");
        for (const QDockWidget* holder : user.window.findChild<ui::Docks*>()->all()) {
            const QString name = holder->widget()->objectName();
            user.trigger(qPrintable(name + "View"));
            const QStringList before = panelsOnView(user);
            user.press(Qt::CTRL | Qt::SHIFT | Qt::Key_M);
            QCOMPARE(panelsOnView(user).join(' '), name);
            user.press(Qt::CTRL | Qt::SHIFT | Qt::Key_M);
            QCOMPARE(panelsOnView(user), before);
        }
    }

    void theTextIsSelectedCopiedSearchedAndColoured() {
        Driver user;
        user.press(Qt::Key_F10, 12);
        auto* strip = user.in<ui::TokenStrip>("tokens");
        QTest::mousePress(strip->viewport(), Qt::LeftButton, {}, strip->pointOf(0, 1));
        const QPointF end = strip->pointOf(0, 3);
        QMouseEvent drag(QEvent::MouseMove, end, end, Qt::NoButton, Qt::LeftButton, Qt::NoModifier);
        QApplication::sendEvent(strip->viewport(), &drag);
        QTest::mouseRelease(strip->viewport(), Qt::LeftButton, {}, end.toPoint());
        user.press(Qt::CTRL | Qt::Key_C);
        QCOMPARE(QApplication::clipboard()->text(), " upon a time");
        QCOMPARE(user.moment().step(), 11);

        user.press(Qt::CTRL | Qt::Key_F);
        QTest::keyClicks(user.window.focusWidget(), "WENT TO");
        QCOMPARE(user.label("matches"), "1/1");
        QCOMPARE(strip->selectedText(), " went to");

        // The name after the prompt could have been any, and what follows it could not.
        const Paragraph& text = strip->flow().paragraphs()[0];
        const Chip& name = text.chips[5];
        const Chip& sure = text.chips[7];
        QCOMPARE(strip->colourOf(text, name), strip->colourOf(text, sure));
        const auto strengthOf = [&](const Chip& chip) {
            const QColor colour = strip->colourOf(text, chip);
            return colour.alphaF() * (1 - colour.lightnessF());
        };
        for (const char* way : {"probability", "entropy"}) {
            user.pick("colouring", way);
            QVERIFY(strengthOf(name) > strengthOf(sure));
        }
        const TopK top = user.moment().trace->record(0)->rowRecords[0].top;
        QVERIFY_HOLDS(strip->describe(text, name),
                      QString::fromStdString(*user.moment().trace->piece(0, top.ids[2])).trimmed());

        const QString tracks = user.in<ui::Timeline>("timeline")->describe(0);
        QVERIFY_HOLDS(tracks, QString("probability: %1%").arg(100 * top.probabilities[0], 0, 'f', 1));
        for (const char* track : {"entropy: ", "time: ", "cache size: "}) QVERIFY_HOLDS(tracks, track);
    }

    void notesAndNamesGoIntoACopyAndAReportOpensWithTheUsersWords() {
        Driver user;
        user.press(Qt::Key_F10, 5);
        const Path sent = user.folder.path() / "sent.gstrace";
        user.onFileDialog(sent);
        user.trigger("export");
        user.window.debugger().openModel("");
        user.drop({sent});
        const std::string bytes = bytesOf(sent);
        user.press(Qt::CTRL | Qt::Key_B);
        user.press(Qt::ALT | Qt::Key_Left, 2);
        user.answer("a first thought");
        user.press(Qt::CTRL | Qt::Key_N);
        user.answer("it <b>turns</b> here");
        user.press(Qt::CTRL | Qt::Key_N);
        user.press(Qt::CTRL | Qt::SHIFT | Qt::Key_B);
        QCOMPARE(user.moment().step(), 4);
        user.press(Qt::CTRL | Qt::SHIFT | Qt::Key_B);
        QCOMPARE(user.moment().step(), 2);

        user.press(Qt::CTRL | Qt::Key_G);
        user.trigger("branchesView");
        user.answer("a first name");
        user.press(Qt::Key_F2);
        user.answer("my try");
        user.press(Qt::Key_F2);
        QCOMPARE(user.tableText("branches"), "0: main||\n1: my try|step 3|\n⚑ it <b>turns</b> here|step 2|\n");
        QCOMPARE(user.in<QTreeWidget>("branches")->topLevelItemCount(), 1);
        user.choose("branches", "⚑ it <b>turns</b> here");
        QCOMPARE(user.moment().step(), 2);
        QCOMPARE(bytesOf(sent), bytes);
        const Path exported = user.folder.path() / "exported.gstrace";
        user.onFileDialog(exported);
        user.trigger("export");
        QVERIFY(bytesOf(exported).find("my try") != std::string::npos);
        QVERIFY(bytesOf(exported).find("a first ") == std::string::npos);

        user.onDialog([](QDialog& dialog) {
            dialog.findChild<QPlainTextEdit*>("description")->setPlainText("I expected a dragon.");
            dialog.accept();
        });
        user.trigger("copyReport");
        QTRY_VERIFY(QApplication::clipboard()->text().contains("I expected a dragon."));
        const QString report = QApplication::clipboard()->text();
        QVERIFY(report.indexOf("dragon") < report.indexOf("nemotron"));
        QVERIFY_HOLDS(report, "turns");
        QVERIFY_HOLDS(report, "| **2** |");
    }

    void thePaletteReachesMenusAndButtonsAndHelpSearches() {
        Driver user;
        runCommand(user, "demo space");
        user.type("Tom saw");
        runCommand(user, "step");
        QVERIFY_HOLDS(user.tokens(), "E7");
        runCommand(user, "prefix workspace");
        runCommand(user, "measure");
        QVERIFY(!user.tableText("effect").isEmpty());

        user.press(Qt::Key_F1);
        auto* manual = user.window.findChild<QDialog*>("manual");
        QTest::keyClicks(manual->findChild<QLineEdit*>("searchManual"), "steering vector\r");
        QVERIFY_HOLDS(manual->findChild<QTextBrowser*>()->textCursor().selectedText(), "steering");

        const QMenu* lessons = user.window.menuBar()->actions()[3]->menu();
        QVERIFY(lessons->actions().size() < 10);
        QVERIFY(std::ranges::all_of(lessons->actions(), [](const QAction* each) { return each->menu() != nullptr; }));
    }

    void aRuleIsAllowedAndACheckIsRunFromWhereItIsSaid() {
        Driver user;
        user.trigger("eos-never-tested");
        QCOMPARE(user.window.findChild<QComboBox*>("fault")->currentText(), "eos-never-tested");
        user.click(user.in<QTreeWidget>("findings"), 0);
        user.push("allowRule");
        QVERIFY_HOLDS(user.tableText("findings"), "stop-condition\nallowed");
        user.push("allowRule");
        QVERIFY(!user.tableText("findings").contains("allowed|"));

        user.drop({ui::serverLesson().trace});
        user.onFileDialog(demoModelFolder());
        user.push("checkMore");
        QVERIFY_HOLDS(user.label("divergence"), "step");
        QCOMPARE(user.banner(), "");
    }

    void compareOffersTheRunBeforeAResetAndForgetsAnUnrelatedOne() {
        Driver user;
        user.type("Tom saw a");
        user.press(Qt::Key_F10, 3);
        user.press(Qt::CTRL | Qt::Key_R);
        user.press(Qt::Key_F10, 3);
        user.trigger("compareView");
        const auto* partner = user.window.findChild<QComboBox*>("compareWith");
        QVERIFY_HOLDS(partner->currentText(), "gstrace");

        user.drop({demoModelFolder()});
        QCOMPARE(user.waiting(0).text, "Tom saw a");
        user.drop({checkpoint("llama")});
        user.trigger("compareView");
        QCOMPARE(partner->currentIndex(), -1);
    }

    void aBannerStaysReadableAndTokensShowsAFailedFirstStep() {
        Driver user;
        user.trigger("refeed-single-embedding");
        auto* banner = user.window.findChild<ui::Banner*>();
        for (int round = 0; round < 2; ++round) {
            user.press(Qt::CTRL | Qt::Key_D);
            const QColor ground = banner->grab().toImage().pixelColor(3, 3);
            const QColor ink = banner->findChild<QLabel*>()->palette().color(QPalette::WindowText);
            QVERIFY(std::abs(ground.lightnessF() - ink.lightnessF()) > 0.5);
            for (const QAbstractButton* button : user.window.menuBar()->findChildren<QAbstractButton*>())
                QCOMPARE(button->palette().color(QPalette::Active, QPalette::ButtonText),
                         QApplication::palette().color(QPalette::ButtonText));
        }

        user.window.debugger().openModel("");
        user.pick("devices", "split");
        user.window.debugger().inputs().reset({});
        user.type("Tom saw a");
        user.pick("fault", "nested-mask-on-host");
        user.press(Qt::Key_F10);
        QVERIFY(user.moment().record->failed);
        QVERIFY_HOLDS(user.tokens(), " saw");
    }

    void everyShardingThatIsOfferedLoads() {
        Driver user;
        const auto* offers = user.window.findChild<QComboBox*>("devices");
        for (const char* family : {"gpt2", "mamba", "nemotron-h-moe", "qwen3-vl"}) {
            user.pick("devices", "automatic");
            user.drop({checkpoint(family)});
            for (int index = 0; index < offers->count(); ++index) {
                user.pick("devices", offers->itemText(index));
                QCOMPARE(user.banner(), "");
            }
        }
    }
};

}  // namespace genscope::test

QTEST_MAIN(genscope::test::WorkspaceTest)
#include "workspace_test.moc"
