#pragma once

#include "core/base/progress.h"
#include "core/target/host.h"
#include "core/target/tampering.h"
#include "core/trace/attaching.h"
#include "core/trace/held_tensor.h"
#include "core/trace/records.h"

namespace genscope {

/// A moment of a trace: just after `step` of `branch`. Step -1 is the start.
struct Place {
    int64_t branch = 0;
    int64_t step = -1;

    auto operator<=>(const Place&) const = default;
};

struct Focus {
    int64_t row = 0;
    int64_t layer = 0;
    int64_t head = 0;  // for Mamba, one of the bands of channels that the trace sums up

    bool operator==(const Focus&) const = default;
};

/// What a target runs, and what it can do.
struct TargetInfo {
    ModelInfo model;
    LoadOptions load;
    bool hasTokenizer = false;
    int64_t gpus = 0;                  // counted only if the model is on one, since counting starts CUDA
    Path python;                       // that runs it; empty for the engine
    bool isProgram = false;            // branch 0 is a program's own run, whose models only its trace describes
    HostPointer host = thisMachine();  // whose paths these are
    Path settings;                     // see `Host::settingsOf`
};

/// The step itself is in the trace.
struct Stepped {
    /// With `Exit`, a program has ended in place of taking a step, and `place` is its last.
    enum class End : std::uint8_t { None, Failed, Eos, Limit, Exit };

    Place place;
    End end = End::None;
    std::string news;       // of that end, if the target words it itself
    bool isJudged = false;  // a reference pass or a request's answer has reached the trace since the last step
    int status = 0;         // that the program exited with
};

/// One step or more, in a row.
struct Steps {
    struct Order {
        Tampering tampering;
        std::string label;  // with one, or where a later step exists already, the step starts a branch
    };

    Place from;
    RunOptions options;
    std::vector<Segment> inputs;  // for the first
    /// That of each step in turn. Nothing once there are no more.
    std::function<std::optional<Order>()> next;
    /// Says whether more are wanted. None follows a step that has an `end`.
    std::function<bool(const Stepped&)> stepped;
    /// A distant host is then sent the orders of a round trip ahead, and those steps come even if they are no longer
    /// wanted. `stepped` must ask the target nothing.
    bool mayRunAhead = false;
    bool resumes = false;  // it is a new call, whose limit of tokens counts from here. Only the engine knows this
};

/// Whatever takes steps when it is told to. Any thread may call it, and a call waits for the one before it. Each throws
/// if the target has died.
class Target {
public:
    virtual ~Target() = default;

    virtual const TargetInfo& info() const = 0;
    virtual bool isAlive() const = 0;

    /// Starts a trace, empty or with all the branches of `earlier`. Steps go to the latest one that has not been ended.
    virtual void begin(const Path& trace, const RunOptions& options, const Path& earlier, const Progress& progress) = 0;
    virtual void end(const Path& trace) = 0;

    /// With no step to take, it only goes to their start.
    virtual void take(const Steps& steps, const Progress& progress) = 0;

    /// The numbers of a step that the trace does not keep.
    virtual std::vector<PinnedTensor> inspect(Place place, Focus focus, const Progress& progress) = 0;
    /// [rows, vocabulary], of the step that was taken last.
    virtual FloatArray logits() = 0;
    /// What each of the step's inputs holds, as text. Only a Python keeps them, and only for its latest step.
    virtual std::vector<std::string> inputValues(Place place) = 0;
    /// Adds what the user has pinned, noted or named to a step, with the text of the `tokens` that it mentions.
    virtual void attach(Place place, const Attached& row, const std::vector<int64_t>& tokens) = 0;

    /// A program's steps cannot be run again, so they keep their tensors as they go: these `paths` whole, and with
    /// `everything` as much of the others as there is room for. It counts from the next step, or the first.
    virtual void keep(const std::vector<std::string>& paths, bool everything) = 0;
    /// A step's modules, operations and tensors, and for a program's its call stack.
    virtual StepItems items(Place place, const Progress& progress) = 0;
    /// One that has a tensor, and as much of that as can be had. Throws `InputError` if the step has none at that path.
    virtual StepItem tensor(Place place, const std::string& path, const Progress& progress) = 0;
    /// See `HeldTensor`.
    virtual FloatArray read(Place place, const std::string& path, const TensorWindow& window,
                            const Progress& progress) = 0;
    virtual TensorFigures figures(Place place, const std::string& path, const Progress& progress) = 0;

    /// The tokens whose embeddings point most nearly the way that each of `rows` does, best first, with their cosines.
    virtual std::vector<TopK> nearestTokens(const FloatArray& rows, int64_t count, const Progress& progress) = 0;
    /// The model's own embeddings of the text's tokens, or of the ids that it lists if there is no tokenizer.
    virtual FloatArray embed(const std::string& text) = 0;
    /// Of those that the tokenizer has.
    virtual TokenPieces pieces(const std::vector<int64_t>& ids) = 0;
};

}  // namespace genscope
