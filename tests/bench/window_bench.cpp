#include <fmt/format.h>
#include <sys/resource.h>

#include "core/target/python.h"
#include "tests/ui/driver.h"
#include "ui/panels/tensor_panel.h"
#include "ui/widgets/chart_view.h"
#include "ui/widgets/plot_library.h"

/// How the window copes with long traces, and how long it makes input wait.
/// usage: window-bench [MODEL | --tensor | --server TRACE], where server_scale.py has written the trace
///
/// Build it with `cmake --build build --target window-bench`. The published results use openai-community/gpt2. It
/// drives the real window off screen at 1366x740, on synthetic traces. A redraw is the median of 15, from the trace to
/// the pixels. It times the four main views, the tokens, the timeline and the layer tree.
namespace genscope::test {
namespace {

constexpr int64_t kLayers = 52;
constexpr int64_t kHeads = 96;
constexpr int64_t kPositions = 32768;
constexpr int64_t kManySteps = 100000;

double millisecondsOf(const std::function<void()>& work) {
    QElapsedTimer timer;
    timer.start();
    work();
    return static_cast<double>(timer.nsecsElapsed()) / 1e6;
}

double medianOf(const std::function<void()>& work) {
    std::array<double, 15> times{};
    std::ranges::generate(times, [&] { return millisecondsOf(work); });
    std::ranges::sort(times);
    return times[times.size() / 2];
}

ModelInfo hybrid(int64_t layers) {
    ModelInfo model{.name = "synthetic",
                    .family = "hybrid",
                    .dtype = "float32",
                    .positions = "rotary",
                    .devices = {{"cpu:0", "host"}}};
    for (int64_t layer = 0; layer < layers; ++layer) {
        const bool attends = layer % 8 == 1;
        model.layers.push_back({"layer",
                                attends ? kFullAttention : kRecurrent,
                                {},
                                {{attends ? "attention" : "mamba2"}},
                                {{"cpu:0", 1 << 26}}});
    }
    return model;
}

StepRecord stepOf(const ModelInfo& model, int64_t number, int64_t past, int64_t fed) {
    StepRecord step;
    static_cast<StepOutline&>(step) = {.step = number, .cache = 0, .rows = 1, .past = past, .fed = fed};
    step.origins = {std::string(fed, fed > 1 ? 'p' : 'g')};
    step.chosen = {(past + fed) % 5000};
    step.ids.shape = step.positions.shape = {1, fed};
    step.masks = {{kFullAttention, 1, fed, past + fed}, {kRecurrent, 1, 1, fed, past, {{{0, fed}}}}};
    for (int64_t slot = past; slot < past + fed; ++slot) {
        step.ids.values.push_back(slot % 5000);
        step.masks[0].runs.push_back({{0, slot + 1}});
        step.slots.push_back(slot);
    }
    step.positions.values = step.slots;
    step.sequences = {{.fed = fed, .past = past}};
    step.inputs = {{"hidden_states", {1, fed, 3136}, "float32", "cpu:0"}};
    for (int64_t layer = 0; layer < std::ssize(model.layers); ++layer) {
        const bool attends = model.layers[layer].mask == kFullAttention;
        ShardRecord shard{"cpu:0", {0}};
        FloatArray norms{{1, kHeads}};
        for (int64_t head = 0; head < kHeads; ++head)
            norms.values.push_back(static_cast<float>(1 + (head * layer + number) % 17));
        if (attends)
            shard.kv =
                KvRecord{"dynamic", "float32", {1, fed, 8, 128}, {}, {1, 8, past + fed, 128}, {}, past, past + fed};
        if (!attends)
            shard.state = StateRecord{.shape = {1, kHeads, 80, 128}, .length = fed, .norm = norms, .change = norms};
        step.layers.push_back({layer,
                               attends ? 0 : 1,
                               {shard},
                               {{1, fed, 4}, std::vector<float>(4 * fed)},
                               {{1, fed}, std::vector<float>(fed, 1)}});
    }
    return step;
}

void writeTrace(const Path& path, int64_t layers, int64_t prefill, int64_t steps) {
    const ModelInfo model = hybrid(layers);
    TraceWriter writer(path, {"benchmark"}, model);
    for (int64_t step = 0; step < steps; ++step)
        writer.write(stepOf(model, step, step == 0 ? 0 : prefill + step - 1, step == 0 ? prefill : 1));
}

void timeViews(Driver& user, const std::string& what,
               std::initializer_list<const char*> names = {"cache", "masks", "state", "placement", "tokens", "timeline",
                                                           "model"}) {
    fmt::print("Redraw, {} (ms):", what);
    for (const char* name : names) {
        auto* panel = dynamic_cast<ui::Panel*>(user.open(name));
        fmt::print(" {} {:.1f},", name, medianOf([&] {
                       panel->refreshNow();
                       for (QCustomPlot* plot : panel->findChildren<QCustomPlot*>()) plot->replot();
                       panel->repaint();
                   }));
    }
    // The peer: the same cells as QCustomPlot's own bars.
    QCustomPlot plain;
    plain.resize(user.view("cache")->size());
    auto* bars = new QCPBars(plain.xAxis, plain.yAxis);
    for (int position = 0; position < kPositions; ++position) bars->addData(position, position);
    plain.rescaleAxes();
    fmt::print(" against {:.1f} for QCustomPlot's own bars\n", medianOf([&] { plain.replot(); }));
}

/// The longest that a timer's event waited while `work` ran.
double longestWait(const std::function<void()>& work) {
    QElapsedTimer clock;
    QTimer pulse;
    qint64 longest = 0;
    QObject::connect(&pulse, &QTimer::timeout, [&] { longest = std::max(longest, clock.restart()); });
    clock.start();
    pulse.start(1);
    work();
    return static_cast<double>(longest);
}

/// Unlike `Driver::settle`, it never sleeps outside the event loop.
void spinUntil(const std::function<bool()>& done) {
    QEventLoop loop;
    QTimer poll;
    QObject::connect(&poll, &QTimer::timeout, [&] {
        if (done()) loop.quit();
    });
    poll.start(2);
    loop.exec();
}

void timeOpening(Driver& user, const Path& path) {
    const double scan = millisecondsOf([&] {
        const Database database(path, Database::Mode::ReadUntrusted);
        for (Query rows = database.query("SELECT * FROM steps"); rows.next();) rows.bytes(13);
    });
    const double opening = millisecondsOf([&] {
        user.window.debugger().openTrace(path);
        spinUntil([&] { return user.moment().trace->path() == path && user.moment().step() >= 0; });
    });
    const double judging = millisecondsOf([&] { spinUntil([&] { return user.window.isSettled(); }); });
    rusage usage{};
    getrusage(RUSAGE_SELF, &usage);
    fmt::print(
        "Opening {} steps: {:.0f} ms, and {:.0f} ms to the verdict, against {:.0f} ms for SQLite to scan them; "
        "the whole process peaks at {} MB\n",
        user.stepCount(), opening, opening + judging, scan, usage.ru_maxrss * 1024 / 1000000);
}

void browseServer(const Path& path) {
    Driver user;
    timeOpening(user, std::filesystem::absolute(path));
    timeViews(user, "a server", {"blocks", "lanes", "cache", "masks", "tokens", "timeline"});
    ui::Document& document = user.window.debugger().document();
    constexpr int kJumps = 20;
    double total = 0;
    const double wait = longestWait([&] {
        for (int jump = 0; jump < kJumps; ++jump) {
            document.selection().setRequest(std::nullopt);
            document.selectStep(user.stepCount() * jump / kJumps);
            total += millisecondsOf([&] { spinUntil([&] { return user.window.isSettled(); }); });
        }
    });
    fmt::print("Going to another step and request takes {:.0f} ms, and input waits at most {:.0f} ms\n", total / kJumps,
               wait);
}

void timeTensor(Driver& user, const char* where) {
    constexpr int kZooms = 14;
    constexpr int kPans = 40;
    user.press(Qt::Key_F10);
    user.press(Qt::Key_F11);
    const auto* panel = dynamic_cast<ui::TensorPanel*>(user.open("tensor"));
    QCustomPlot* plot = panel->view()->plot();
    const auto isDrawn = [&] { return panel->view()->chart().y.all.size() == kPositions; };
    const auto settled = [&] { spinUntil([&] { return user.window.isSettled(); }); };
    const double opening = millisecondsOf([&] {
        user.window.debugger().document().selection().setPart("model.embed_tokens.weight");
        spinUntil(isDrawn);
        plot->replot();
    });
    fmt::print("32,768 x 4,096 in {}: drawn after {:.0f} ms, and its histogram {:.0f} ms later\n", where, opening,
               millisecondsOf([&] { spinUntil([&] { return !user.label("tensorFigures").isEmpty(); }); }));
    user.trigger("tensorView");
    for (int zoom = 1; zoom <= kZooms; ++zoom) {
        user.press(Qt::Key_Plus);
        if (zoom % 3 != 2) continue;
        std::vector<double> frames;
        double longestRead = 0;
        for (int pan = 0; pan < kPans; ++pan) {
            frames.push_back(millisecondsOf([&] {
                QTest::keyClick(plot, pan < kPans / 2 ? Qt::Key_Down : Qt::Key_Up);
                plot->replot(QCustomPlot::rpImmediateRefresh);
            }));
            longestRead = std::max(longestRead, millisecondsOf([&] {
                                       QApplication::processEvents();
                                       settled();
                                   }));
        }
        std::ranges::sort(frames);
        fmt::print(
            "  {:.0f} lines in view: a pan is drawn in {:.1f} ms (at most {:.1f}), and is sharp within {:.0f} ms\n",
            plot->yAxis->range().size(), frames[kPans / 2], frames.back(), longestRead);
    }
}

void browseTensor() {
    Driver user;
    const Path folder = user.folder.path();
    if (QProcess::execute(likelyPythons(*thisMachine()).front().c_str(),
                          {GENSCOPE_TEST_SOURCES "/bench/wide_checkpoint.py", folder.c_str()}) != 0)
        qFatal("the checkpoint was not written");
    user.drop({folder / "model"});
    user.window.debugger().inputs().reset({{.ids = {5, 6, 7}}});
    timeTensor(user, "the engine");
    user.fillIn({});
    user.drop({folder / "script.py"});
    timeTensor(user, "a script");

    // The peer: QCustomPlot's own colour map, which holds every value.
    QCustomPlot plain;
    plain.resize(user.open("tensor")->size());
    const double opening = millisecondsOf([&] {
        auto* map = new QCPColorMap(plain.xAxis, plain.yAxis);
        map->data()->setSize(4096, kPositions);
        map->data()->fill(1);
        plain.rescaleAxes();
        plain.replot();
    });
    fmt::print("QCustomPlot's own colour map: drawn after {:.0f} ms, and again in {:.1f} ms\n", opening,
               medianOf([&] { plain.replot(); }));
}

void run(const std::string& model) {
    Driver user;
    const Path many = user.folder.path() / "many.gstrace";
    writeTrace(many, 2, 1, kManySteps);
    timeOpening(user, many);
    timeViews(user, "100,000 steps");
    user.press(Qt::CTRL | Qt::Key_1);
    user.press(Qt::Key_A);
    timeViews(user, "100,000 steps, with all of the cache in view");

    const Path wide = user.folder.path() / "wide.gstrace";
    writeTrace(wide, kLayers, kPositions, kHistorySteps);
    user.drop({wide});
    timeViews(user, "32,768 positions and 52 layers, a decode step");
    user.trigger("first");
    timeViews(user, "32,768 positions and 52 layers, the prefill");

    ui::Debugger& debugger = user.window.debugger();
    const auto settled = [&] { spinUntil([&] { return user.window.isSettled(); }); };
    user.drop({checkpoint("gpt2")});
    const double idle =
        longestWait([] { spinUntil([deadline = QDeadlineTimer(1000)] { return deadline.hasExpired(); }); });
    const double loading = longestWait([&] {
        debugger.openModel(model);
        settled();
    });
    user.configure([](LoadOptions&, RunOptions& options) { options = {.maxNewTokens = 200, .ignoreEos = true}; });
    const double running = longestWait([&] {
        debugger.stepper().run();
        settled();
    });
    fmt::print(
        "Longest wait for input (ms): {:.0f} while {} loads and {:.0f} while it runs, against {:.0f} when idle\n",
        loading, user.moment().model().name, running, idle);
}

}  // namespace
}  // namespace genscope::test

int main(int argc, char** argv) {
    qputenv("QT_QPA_PLATFORM", "offscreen");
    const QApplication application(argc, argv);
    const std::string first = argc > 1 ? argv[1] : "";
    using namespace genscope::test;
    argc > 2 ? browseServer(argv[2]) : first == "--tensor" ? browseTensor() : run(first);
}
