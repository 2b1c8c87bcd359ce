#include <QDir>
#include <csignal>

#include "core/trace/describe.h"
#include "tests/ui/driver.h"

namespace genscope::test {
namespace {

/// The processes that this one has started.
std::vector<int> childProcesses() {
    std::vector<int> found;
    for (const QString& name : QDir("/proc").entryList({"[1-9]*"}, QDir::Dirs)) {
        QFile status("/proc/" + name + "/status");
        if (status.open(QIODevice::ReadOnly) &&
            status.readAll().contains("PPid:\t" + QByteArray::number(QCoreApplication::applicationPid()) + "\n"))
            found.push_back(name.toInt());
    }
    return found;
}

std::vector<int64_t> chosenIn(Driver& user) {
    return chosenByRow(user.moment().trace->steps().all()).at(0);
}

}  // namespace

/// The engine is a process of its own.
class EngineTest : public QObject {
    Q_OBJECT

private Q_SLOTS:
    void theWindowOutlivesItAndGoesOn_data() {
        QTest::addColumn<int>("before");
        QTest::newRow("before the first step") << 0;
        QTest::newRow("after some") << 3;
    }

    void theWindowOutlivesItAndGoesOn() {
        QFETCH(int, before);
        std::vector<int64_t> due;
        {
            Driver unharmed;
            unharmed.press(Qt::Key_F10, 6);
            due = chosenIn(unharmed);
        }
        QVERIFY(childProcesses().empty());

        Driver user;
        user.press(Qt::Key_F10, before);
        QCOMPARE(childProcesses().size(), 1);
        kill(childProcesses()[0], SIGKILL);
        user.press(Qt::Key_F10);
        QVERIFY_HOLDS(user.banner(), "genscope-engine was ended by signal 9");
        QCOMPARE(user.stepCount(), before);
        QVERIFY_HOLDS(user.window.findChild<QLabel*>("liveState")->text(), "Incomplete");
        user.press(Qt::Key_F10, 6 - before);
        QCOMPARE(chosenIn(user), due);
        QCOMPARE(summaryOf(*user.moment().verdict), "");
        QCOMPARE(childProcesses().size(), 1);
    }

    void aModelThatIsRefusedLeavesNoProcess() {
        Driver user;
        const std::vector<int> first = childProcesses();
        user.window.debugger().openModel(user.folder.path() / "missing");
        user.settle();
        QVERIFY_HOLDS(user.banner(), "no such file or folder");
        QCOMPARE(childProcesses(), first);
    }
};

}  // namespace genscope::test

QTEST_MAIN(genscope::test::EngineTest)
#include "engine_test.moc"
