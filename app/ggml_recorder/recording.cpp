#include "app/ggml_recorder/recording.h"

#include <bit>
#include <csignal>

#include <fcntl.h>
#include <fmt/format.h>
#include <sys/file.h>
#include <sys/socket.h>
#include <sys/un.h>
#include <unistd.h>

#include "core/base/mapped_file.h"
#include "core/trace/columns.h"
#include "core/trace/reader.h"

namespace genscope::ggml {
namespace {

/// The processes of a run choose their names in turn.
class FolderTurn {
public:
    explicit FolderTurn(const Path& folder) : descriptor_(::open(folder.c_str(), O_RDONLY | O_CLOEXEC)) {
        ::flock(descriptor_, LOCK_EX);
    }
    ~FolderTurn() { ::close(descriptor_); }
    FolderTurn(const FolderTurn&) = delete;
    FolderTurn& operator=(const FolderTurn&) = delete;

private:
    int descriptor_;
};

bool isOfRun(const Path& trace, const std::string& run) try {
    return isPresent(trace) && TraceReader(trace).session().runId == run;
} catch (const InputError&) {
    return false;
}

/// A program that stands between may have closed the descriptor, and llama.cpp may have used it again.
bool isChannel(int descriptor) {
    sockaddr_un peer{};
    socklen_t size = sizeof peer;
    const bool isConnected = ::getpeername(descriptor, reinterpret_cast<sockaddr*>(&peer), &size) == 0;
    return isConnected && peer.sun_family == AF_UNIX && size == sizeof peer.sun_family;
}

/// Steps 0, 1, 4, 16 and so on up to this keep the nodes of a few layers, so that a check can go down to one.
constexpr int64_t kLastSampled = 1024;

bool isSampled(int64_t step) {
    const auto number = static_cast<std::uint64_t>(step);
    return step == 0 || (step <= kLastSampled && std::has_single_bit(number) && std::countr_zero(number) % 2 == 0);
}

/// Then other settings than the file's are meant.
bool asksForRope(const std::string& command) {
    return command.find(" --rope-") != std::string::npos;
}

}  // namespace

Order Order::parse(const char* text) {
    const Json given = Json::parse(text);
    std::string trace;  // a path need not be text
    for (const int byte : given.at("trace")) trace += static_cast<char>(byte);
    Order order{trace, codec::decode<SessionInfo>(given.at("session").get<std::string>()),
                given.value("is_locked", false)};
    if (given.contains("focus")) order.focus = codec::decode<OperationSlice>(given.at("focus").get<std::string>());
    order.isStepped = given.value("is_stepped", false);
    return order;
}

Recording::Recording(const Order& order, const Graph& graph, std::shared_ptr<const ModelFile> file)
    : order_(order), file_(std::move(file)), model_(modelOf(graph, *file_)), hasPiece_(file_->tokens.size()) {
    SessionInfo session = order.session;
    if (const std::string version = versionOfLibrary(); !version.empty()) session.versions["ggml"] = version;
    Path path = order.trace;
    const FolderTurn turn(path.parent_path());
    for (int64_t part = 2; session.part ? isPresent(path) : isOfRun(path, session.runId); session.part = part++)
        path = pathOfPart(order.trace, part);
    writer_.emplace(path, session, model_,
                    order.isLocked && !session.part ? TraceFile::Lock::Held : TraceFile::Lock::Take);
    writer_->markIdle(true);
    if (session.part || !order.isStepped || !isChannel(kChannelDescriptor)) return;
    debugger_.emplace(kChannelDescriptor);
    debugger_->send({});
}

std::optional<Json> Recording::waitForTurn() {
    if (!debugger_) return std::nullopt;
    std::optional<Message> wish = debugger_->receive();
    // Whoever started the program has gone, and so could never stop it.
    if (!wish) ::raise(SIGKILL);
    return wish.value().fields;
}

std::deque<OperationSlice> Recording::slicesWanted(const Graph& graph, const Sequences::Step& step) const {
    if (order_.focus) {
        const bool isHere = order_.focus->step == steps_ && order_.focus->target == "layer" &&
                            order_.focus->index < graph.tokenCount() && order_.focus->layer < std::ssize(graph.layers);
        return isHere ? std::deque{*order_.focus} : std::deque<OperationSlice>();
    }
    std::deque<OperationSlice> slices;
    // A stop inside a layer keeps a GPU from fusing its nodes, which could change the program's output.
    const auto isOnHost = [](const GraphLayer& layer) { return layer.output != nullptr && layer.output->isOnHost(); };
    std::set<std::tuple<std::optional<size_t>, bool, bool>> kinds;
    for (int64_t index = 0; isSampled(steps_) && index < std::ssize(graph.layers); ++index) {
        const GraphLayer& layer = graph.layers[index];
        if (kinds.emplace(layer.group, layer.isRecurrent, layer.hasExperts).second && isOnHost(layer))
            slices.push_back({.step = steps_, .target = "layer", .layer = index, .index = step.runs[0].record.fed - 1});
    }
    return slices;
}

TokenPieces Recording::newPiecesIn(const StepRecord& record) {
    TokenPieces pieces;
    const auto add = [&](int64_t id) {
        if (!Range{0, std::ssize(hasPiece_)}.contains(id) || hasPiece_[id]) return;
        hasPiece_[id] = true;
        pieces[id] = file_->piece(id).value();
    };
    std::ranges::for_each(record.ids.values, add);
    for (const SequenceRecord& sequence : record.sequences) {
        if (sequence.outcome) std::ranges::for_each(sequence.outcome->top.ids, add);
    }
    return pieces;
}

void Recording::step(const Graph& graph, void* scheduler, const std::function<int(Stops&)>& run) {
    if (graph.layers.size() != model_.layers.size()) throw std::runtime_error("its number of layers has changed");
    const std::optional<Json> wish = waitForTurn();
    writer_->markIdle(false);
    const Fed fed = Fed::read(graph);
    Sequences::Step step = sequences_.begin(graph, fed, steps_);
    Stops stops;
    const StreamCapture captured(graph, stops, lastOutputsOf(fed, step.runs), std::ranges::is_sorted(fed.outputs));
    std::deque<OperationSlice> slices = slicesWanted(graph, step);
    for (OperationSlice& slice : slices) {
        const auto own =
            std::ranges::find_if(step.runs, [&](const auto& each) { return covers(each.record, slice.index); });
        captureSlice(graph, scheduler, own->tokens[slice.index - own->record.begin], stops, slice);
    }
    Inside inside;
    if (wish) inside.capture(graph, stops, wish->at("paths").get<std::vector<std::string>>(), wish->at("everything"));
    const auto began = std::chrono::steady_clock::now();
    const int status = run(stops);
    const std::chrono::duration<double> taken = std::chrono::steady_clock::now() - began;
    stops.requireSound();
    sequences_.end(graph, fed, step);
    const std::vector<Request> requests = std::move(step.requests);
    StepRecord record = recordOf(graph, scheduler, model_, fed, std::move(step), captured, std::move(spareLayers_));
    record.step = steps_++;
    record.seconds = taken.count();
    record.failed = status != 0;
    constexpr int kAborted = 1;  // by the program's own wish
    if (record.failed)
        record.error = {.message = fmt::format("ggml ended the graph with status {}", status),
                        .isStop = status == kAborted};
    if (record.step == 0 && graph.groups.empty())
        record.remarks = {
            "llama.cpp gives this model no positions, so each step is taken to continue the state that it reads"};
    const TokenPieces pieces = newPiecesIn(record);
    record = withColumns(std::move(record));
    writer_->write(record, {}, pieces, requests, [&] {
        if (record.step == 0) writer_->attach(record, contentsOf(graph, *file_));
        if (record.step == 0 && !asksForRope(order_.session.command))
            writer_->attach(record, Testimony{.witness = kConfigFile, .lost = lostSettingsOf(graph, *file_)});
        for (const OperationSlice& slice : slices) {
            if (!slice.operations.empty()) writer_->attach(record, slice);
        }
        writer_->markIdle(true);
    });
    spareLayers_ = std::move(record.layers);
    tellDebugger(std::move(inside));
}

void Recording::refuse(const std::string& why) {
    waitForTurn();
    StepRecord record{{.step = steps_++, .rows = 1, .failed = true, .origins = {""}, .chosen = {kNoToken}}};
    record.sequences.emplace_back();
    record.error = {.message = why};
    writer_->write(record, {}, {}, {});
    tellDebugger({});
}

void Recording::tellDebugger(Inside inside) {
    if (!debugger_) return;
    Message news{{{"tensors", Json::array()}}};
    news.fields["items"] = news.putRecord(inside.items);
    for (; !inside.tensors.empty(); inside.tensors.pop_front())
        news.fields["tensors"].push_back(news.putRecord(inside.tensors.front()));
    debugger_->send(news);
}

void Recording::lose(const std::string& why) {
    writer_->lose(why);
}

}  // namespace genscope::ggml
