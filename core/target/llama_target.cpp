// A llama.cpp command as a target. Its recorder waits before each step, and sends the step's tensors after it.

#include <deque>
#include <thread>

#include <fmt/format.h>
#include <sys/wait.h>

#include "core/target/llama_cpp.h"
#include "core/target/local_process.h"
#include "core/target/python_target.h"
#include "core/trace/trace_file.h"
#include "core/trace/validate.h"

namespace genscope {
namespace {

class LlamaTarget final : public Target {
public:
    LlamaTarget(Script script, std::shared_ptr<Console> console, bool printsToError)
        : script_(std::move(script)), console_(std::move(console)), printsToError_(printsToError) {
        info_ = {.model = {.name = script_.file.filename()}, .hasTokenizer = true, .isProgram = true};
    }
    ~LlamaTarget() override { stop(); }
    LlamaTarget(const LlamaTarget&) = delete;
    LlamaTarget& operator=(const LlamaTarget&) = delete;

    const TargetInfo& info() const override { return info_; }
    bool isAlive() const override { return true; }

    /// It returns once the program has a model, since only then is there a trace.
    void begin(const Path& trace, const RunOptions& /*options*/, const Path& /*earlier*/,
               const Progress& progress) override {
        const std::scoped_lock lock(turn_);
        if (run_) throw InputError(script_.file, "it has been started already");
        Recorded order{script_.arguments, trace_ = trace, {}, true};
        order.words.insert(order.words.begin(), script_.file.has_parent_path() ? script_.file : "." / script_.file);
        Launch launch = run_.emplace(order).launch();
        if (const std::string why = run_->obstacle(); !why.empty()) throw InputError(script_.file, why);
        launch.console = console_;
        launch.printsToError = printsToError_;
        launch.folder = script_.folder;
        process_.emplace(launch);
        if (await(progress)) return;
        const std::string said = console_ ? lastLineOf(console_->drain()) : "";
        throw InputError(script_.file, fmt::format("it {}, and ran no model of llama.cpp's{}", describeStatus(*status_),
                                                   said.empty() ? "" : ". Its last line was: " + said));
    }

    void end(const Path& /*trace*/) override {
        const std::scoped_lock lock(turn_);
        const bool wasRunning = !status_;
        stop();
        if (wasRunning) closeLeftTrace(trace_, "the program was stopped before its end");
    }

    void take(const Steps& steps, const Progress& progress) override {
        const bool isNext = steps.from == Place{0, taken_ - 1};
        while (const auto order = steps.next()) {
            if (!isNext || !order->label.empty() || !steps.inputs.empty() || !order->tampering.edits.empty() ||
                !order->tampering.fault.empty())
                throw InputError(script_.file.filename(),
                                 "a run of llama.cpp can only go on from its last step, unchanged. To go back or to "
                                 "edit a step, open its GGUF file");
            const Stepped stepped = step(progress);
            if (!steps.stepped(stepped) || stepped.end != Stepped::End::None) return;
        }
    }

    std::vector<PinnedTensor> inspect(Place, Focus, const Progress&) override { return {}; }
    FloatArray logits() override { lacks("all of a step's logits. They are the tensor model/result_output"); }
    std::vector<std::string> inputValues(Place) override { return {}; }

    void attach(Place place, const Attached& row, const std::vector<int64_t>& /*tokens*/) override {
        Database trace(trace_, Database::Mode::Amend);
        row.insertInto(trace, place.branch, place.step);
    }

    void keep(const std::vector<std::string>& paths, bool everything) override {
        const std::scoped_lock lock(turn_);
        wish_ = {{{"paths", paths}, {"everything", everything}}};
    }

    StepItems items(Place place, const Progress&) override {
        const auto inside = insideOf(place);
        return inside ? inside->items : StepItems{.remark = kGone};
    }
    StepItem tensor(Place place, const std::string& path, const Progress&) override {
        return tensorAt(place, path)->item;
    }
    FloatArray read(Place place, const std::string& path, const TensorWindow& window,
                    const Progress& progress) override {
        return valuesAt(place, path).read(window, progress);
    }
    TensorFigures figures(Place place, const std::string& path, const Progress& progress) override {
        return valuesAt(place, path).figures(progress);
    }

    std::vector<TopK> nearestTokens(const FloatArray&, int64_t, const Progress&) override { lacks("its embeddings"); }
    FloatArray embed(const std::string&) override { lacks("its embeddings"); }
    TokenPieces pieces(const std::vector<int64_t>&) override { return {}; }

private:
    static constexpr const char* kGone = "Only the latest steps of llama.cpp keep their tensors.";

    struct Inside {
        int64_t step = 0;
        int64_t values = 0;
        StepItems items;
        std::vector<SavedTensor> tensors;
    };

    [[noreturn]] void lacks(const char* what) const {
        throw InputError(script_.file.filename(), std::string("llama.cpp does not hand over ") + what);
    }

    /// Nothing once the program has ended. Its children may keep the channel open for longer.
    std::optional<Message> await(const Progress& progress) {
        constexpr int kPoll = 20;  // milliseconds
        for (bool isOpen = true; !status_;) {
            if (isOpen && process_->isReady(kPoll)) {
                if (auto news = process_->receive()) return news;
                isOpen = false;
            }
            status_ = process_->status();
            if (status_) run_->finish(*status_);
            if (!isOpen) std::this_thread::sleep_for(std::chrono::milliseconds(kPoll));
            if (progress) progress(0);
        }
        return std::nullopt;
    }

    Stepped step(const Progress& progress) {
        constexpr int64_t kMostKept = int64_t{1} << 27;  // values
        const std::scoped_lock lock(turn_);
        // A step that was given up still comes.
        if (!std::exchange(isAsked_, true)) process_->send(wish_);
        const std::optional<Message> news = await(progress);
        if (!news) {
            return {{0, taken_ - 1},
                    Stepped::End::Exit,
                    fmt::format("The program {}.", describeStatus(*status_)),
                    false,
                    WIFEXITED(*status_) ? WEXITSTATUS(*status_) : 128 + WTERMSIG(*status_)};
        }
        isAsked_ = false;
        Inside inside{taken_, 0, news->recordAt<StepItems>(news->fields.at("items")),
                      news->recordsAt<SavedTensor>(news->fields.at("tensors"))};
        validate(inside.items);
        for (const SavedTensor& tensor : inside.tensors) inside.values += std::ssize(tensor.values.values);
        const std::scoped_lock keeping(ofKept_);
        keptValues_ += kept_.emplace_back(std::make_shared<Inside>(std::move(inside)))->values;
        for (; kept_.size() > 1 && (keptValues_ > kMostKept || kept_.size() > 64); kept_.pop_front())
            keptValues_ -= kept_.front()->values;
        return {{0, taken_++}};
    }

    void stop() {
        if (!process_ || status_) return;
        process_->kill();
        while (!(status_ = process_->status())) std::this_thread::sleep_for(std::chrono::milliseconds(1));
    }

    std::shared_ptr<const Inside> insideOf(Place place) {
        const std::scoped_lock lock(ofKept_);
        const auto found = std::ranges::find(kept_, place.step, &Inside::step);
        return found == kept_.end() ? nullptr : *found;
    }

    std::shared_ptr<const SavedTensor> tensorAt(Place place, const std::string& path) {
        const auto inside = insideOf(place);
        if (!inside) throw InputError(path, "only the latest steps of llama.cpp keep their tensors");
        const auto found =
            std::ranges::find(inside->tensors, path, [](const SavedTensor& each) { return each.item.path; });
        if (found == inside->tensors.end())
            throw InputError(
                path,
                fmt::format(
                    "step {} has no such tensor. A layer's output is named like blk.0, and a node like blk.0/ffn_out-0",
                    place.step));
        return {inside, &*found};
    }

    HeldTensor valuesAt(Place place, const std::string& path) {
        const auto tensor = tensorAt(place, path);
        const auto bytes = std::as_bytes(std::span(tensor->values.values));
        return {
            tensor->item.shape, DType::Float32, {reinterpret_cast<const char*>(bytes.data()), bytes.size()}, tensor};
    }

    Script script_;
    std::shared_ptr<Console> console_;
    bool printsToError_;
    TargetInfo info_;
    std::mutex turn_;
    Path trace_;
    std::optional<RecordedRun> run_;
    std::optional<LocalProcess> process_;
    std::optional<int> status_;
    Message wish_{{{"paths", Json::array()}, {"everything", false}}};
    bool isAsked_ = false;
    std::atomic<int64_t> taken_ = 0;
    std::mutex ofKept_;  // so that tensors can be read while a server waits for a request
    std::deque<std::shared_ptr<const Inside>> kept_;
    int64_t keptValues_ = 0;
};

}  // namespace

std::shared_ptr<Target> startLlamaCpp(const Script& script, const std::shared_ptr<Console>& console,
                                      bool printsToError) {
    return std::make_shared<LlamaTarget>(script, console, printsToError);
}

}  // namespace genscope
