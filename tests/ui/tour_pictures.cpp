#include <QApplication>
#include <QTreeWidget>

#include "core/io/model_folder.h"
#include "tests/ui/driver.h"

/// Takes the pictures of the README and the tour, by using the real window.
/// usage: tour-pictures FOLDER MODEL PREFIX.npy
/// The model is SmolLM2-135M, and the prefix is its embedding of "Bonjour, voici une histoire en français:".
int main(int argc, char** argv) {
    using namespace genscope;
    const QApplication application(argc, argv);
    if (argc != 4) qFatal("usage: tour-pictures FOLDER MODEL PREFIX.npy");
    test::Driver user;
    const auto save = [&](const QString& name) {
        user.settle();
        const QImage picture = user.window.grab().toImage().convertToFormat(QImage::Format_RGB32);
        if (!picture.save(QString("%1/%2.png").arg(argv[1], name), "PNG", 0)) qFatal("the picture cannot be written");
    };

    user.pick("devices", "split");
    user.configure([](LoadOptions&, RunOptions& run) { run = {.prefillChunk = 8, .maxNewTokens = 15}; });
    user.pick("fault", "mask-aligned-top-left");
    user.trigger("addSpace");
    user.type("Once upon a time,");
    user.press(Qt::Key_F5);
    user.press(Qt::Key_F8);
    save("engine");

    user.trigger("refeed-single-embedding");
    user.press(Qt::ALT | Qt::Key_Right, 4);
    save("lesson");

    user.trigger("stale-state-slot");
    save("server");

    user.fillIn({});
    user.drop({GENSCOPE_TEST_SOURCES "/ui/long_chat.py"});
    user.press(Qt::Key_F5);
    user.trigger("numbersView");
    save("window");

    user.drop({argv[2]});
    user.configure([](LoadOptions&, RunOptions& run) { run = {.maxNewTokens = 24}; });
    user.window.debugger().inputs().reset({});
    user.drop({argv[3]});
    user.type("Once upon a time");
    user.press(Qt::Key_F5);
    user.trigger("prefixWorkspace");
    user.push("measureEffect");
    user.push("sweepScales");
    user.click(user.in<QTreeWidget>("effect"), 6);
    user.click(user.view("heads"), 4, 23);
    save("prefix");

    user.fillIn({});
    user.drop({GENSCOPE_TEST_SOURCES "/ui/long_chat.py"});
    user.press(Qt::Key_F10);
    user.press(Qt::Key_F11);
    user.choose("inside", "queries");
    save("inside");

    user.press(Qt::CTRL | Qt::Key_D);
    user.drop({demoModelFolder()});
    user.window.debugger().inputs().reset({});
    user.type("Once upon a time, Tom went to the");
    user.press(Qt::Key_F10, 12);
    user.press(Qt::ALT | Qt::Key_Home);
    user.click(user.in<QTreeWidget>("next"), 1, true);
    user.press(Qt::Key_F10, 9);
    user.trigger("addSpace");
    for (const char* view : {"compareView", "inspectorView", "numbersView"}) user.trigger(view);
    user.pick("numbersKind", "lens");
    save("branches");
}
