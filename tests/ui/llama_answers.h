#pragma once

#include <QProcess>

#include "core/io/npy.h"
#include "core/target/python.h"
#include "tests/ui/driver.h"

namespace genscope::test {

/// What llama_answers.py finds with transformers.
class LlamaAnswers {
public:
    LlamaAnswers() {
        const QStringList arguments{GENSCOPE_TEST_SOURCES "/ui/llama_answers.py", checkpoint("llama").c_str(),
                                    folder_.path().c_str()};
        if (QProcess::execute(likelyPythons(*thisMachine()).front().c_str(), arguments) != 0)
            qFatal("transformers gave no answers");
    }

    Path file(const std::string& name) const { return folder_.path() / (name + ".npy"); }
    Path script() const { return folder_.path() / "script.py"; }
    std::vector<float> operator[](const std::string& name) const { return readNpy(MappedFile(file(name))).toFloats(); }

    /// For a test's data: a row for each thing that can run the model, in the column "runner".
    static void addRunners() {
        QTest::addColumn<QString>("runner");
        for (const char* runner : {"engine", "checkpoint", "script"}) QTest::newRow(runner) << runner;
    }

    /// Takes the same four steps in the window.
    void run(Driver& user, const QString& runner = "engine", const Path& prefix = {}) const {
        ui::Debugger& debugger = user.window.debugger();
        if (runner == "script") {
            user.fillIn({{"arguments", prefix.c_str()}});
            user.drop({script()});
            return user.press(Qt::Key_F10, 4);
        }
        qputenv("HF_MODULES_CACHE", (user.folder.path() / "modules").c_str());
        runner == "engine" ? debugger.openModel(checkpoint("llama"))
                           : debugger.openTrusting(folder_.path() / "own", thisMachine());
        user.settle();
        user.configure([](LoadOptions&, RunOptions& run) { run = {.maxNewTokens = 4, .ignoreEos = true}; });
        debugger.inputs().reset({});
        if (!prefix.empty()) user.drop({prefix});
        debugger.inputs().add({.ids = {5, 6, 7, 30, 9, 11}});
        user.press(Qt::Key_F10, 4);
    }

private:
    ScratchFolder folder_;
};

}  // namespace genscope::test
