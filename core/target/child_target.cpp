#include "core/target/child_target.h"

#include <cmath>

#include "core/trace/validate.h"

namespace genscope {
namespace {

Message order(const char* what, Place place = {}) {
    return {{{"do", what}, {"branch", place.branch}, {"step", place.step}}};
}

Message orderOn(const char* what, Place place, const std::string& path) {
    Message question = order(what, place);
    question.fields["path"] = path;
    return question;
}

Message preparationFor(const Steps& steps) {
    Message question = order("prepare", steps.from);
    question.fields["resumes"] = steps.resumes;
    question.fields.update(
        {{"options", question.putRecord(steps.options)}, {"inputs", question.putRecords(steps.inputs)}});
    return question;
}

Message questionFor(const Steps::Order& step) {
    Message question{{{"do", "step"}, {"fault", step.tampering.fault}, {"label", step.label}}};
    Json edits = Json::array();
    for (const Edit& edit : step.tampering.edits) {
        edits.push_back({{"text", edit.text()},
                         {"kind", edit.kind().name},
                         {"parameters", edit.parameters()},
                         {"values", edit.values().values.empty() ? Json() : question.putRecord(edit.values())}});
    }
    question.fields["edits"] = std::move(edits);
    return question;
}

/// Enough to keep a host at work while an answer travels. A breakpoint is passed by as many, so there are none where
/// waiting costs little.
int64_t stepsAhead(double roundTrip, double secondsOfStep) {
    constexpr double kNearby = 0.005;
    constexpr double kSmallShare = 0.1;
    constexpr double kMost = 256;
    if (secondsOfStep <= 0 || roundTrip < std::max(kNearby, kSmallShare * secondsOfStep)) return 0;
    return static_cast<int64_t>(std::min(std::ceil(roundTrip / secondsOfStep), kMost));
}

class ChildTarget final : public Target {
public:
    ChildTarget(const HostPointer& host, const Launch& launch, Message question, const Progress& progress)
        : child_(*host, launch) {
        question.fields.update({{"do", "load"}, {"version", GENSCOPE_VERSION}});
        const Message answer = child_.ask(question, progress);
        const Json& fields = answer.fields;
        info_ = {answer.recordAt<ModelInfo>(fields.at("model")), answer.recordAt<LoadOptions>(fields.at("options")),
                 fields.at("has_tokenizer"), fields.at("gpus")};
        info_.host = host;
        info_.isProgram = fields.value("is_program", false);
        if (fields.value("is_python", false)) info_.python = launch.program;
        info_.model.path = answer.bytesAt(fields.at("path"));
        info_.settings = host->settingsOf(info_.model.path);
    }

    const TargetInfo& info() const override { return info_; }
    bool isAlive() const override { return child_.isAlive(); }

    void begin(const Path& trace, const RunOptions& options, const Path& earlier, const Progress& progress) override {
        Message question = order("begin");
        Process& process = child_.process();
        const Path& there = tracesThere_[trace] = process.tracePath(trace);
        question.fields.update(
            {{"trace", question.put(there)},
             {"options", question.putRecord(options)},
             {"earlier", question.put(earlier.empty() ? earlier : process.handOver(earlier, progress))}});
        child_.ask(question, progress);
    }

    void end(const Path& trace) override {
        Message question = order("end");
        question.fields["trace"] = question.put(tracesThere_.at(trace));
        child_.ask(question);
    }

    void take(const Steps& steps, const Progress& progress) override {
        int64_t asked = 0;
        int64_t answered = 0;
        double seconds = 0;  // that the latest step took on its host
        const auto next = [&]() -> std::optional<Message> {
            if (asked++ == 0) return preparationFor(steps);
            const auto wanted = steps.next();
            return wanted ? std::optional(questionFor(*wanted)) : std::nullopt;
        };
        const auto hear = [&](const Message& answer) {
            if (answered++ == 0) return true;
            const Json& fields = answer.fields;
            const Stepped step{{fields.at("branch"), fields.at("step")},
                               fields.at("end"),
                               fields.value("news", ""),
                               fields.value("is_judged", false),
                               fields.value("status", 0)};
            seconds = fields.value("seconds", 0.0);
            return steps.stepped(step) && step.end == Stepped::End::None;
        };
        // The first step goes with its preparation, so that it costs one round trip.
        const auto mostAtOnce = [&]() -> int64_t {
            if (answered == 0) return 2;
            return 1 + (steps.mayRunAhead ? stepsAhead(child_.process().roundTrip().value_or(0), seconds) : 0);
        };
        child_.askInTurn({next, hear, mostAtOnce}, progress);
    }

    std::vector<PinnedTensor> inspect(Place place, Focus focus, const Progress& progress) override {
        Message question = order("inspect", place);
        question.fields.update({{"row", focus.row}, {"layer", focus.layer}, {"head", focus.head}});
        const Message answer = child_.ask(question, progress);
        return answer.recordsAt<PinnedTensor>(answer.fields.at("tensors"));
    }

    FloatArray logits() override {
        const Message answer = child_.ask(order("logits"));
        return answer.recordAt<FloatArray>(answer.fields.at("logits"));
    }

    std::vector<std::string> inputValues(Place place) override {
        return child_.ask(order("values", place)).fields.at("values");
    }

    void attach(Place place, const Attached& row, const std::vector<int64_t>& tokens) override {
        Message question = order("attach", place);
        question.fields.update({{"kind", row.kind}, {"record", question.putEncoded(row.encoded)}, {"tokens", tokens}});
        child_.ask(question);
    }

    void keep(const std::vector<std::string>& paths, bool everything) override {
        if (info_.isProgram) child_.ask({{{"do", "keep"}, {"paths", paths}, {"everything", everything}}});
    }

    StepItems items(Place place, const Progress& progress) override {
        auto found = askFor<StepItems>(order("items", place), progress);
        validate(found);
        return found;
    }

    StepItem tensor(Place place, const std::string& path, const Progress& progress) override {
        auto found = askFor<StepItem>(orderOn("tensor", place, path), progress);
        validate(found);
        return found;
    }

    FloatArray read(Place place, const std::string& path, const TensorWindow& window,
                    const Progress& progress) override {
        Message question = orderOn("read", place, path);
        Json& axes = question.fields["window"] = Json::array();
        for (const AxisWindow& axis : window) axes.push_back({axis.range.begin, axis.range.end, axis.pool});
        return askFor<FloatArray>(question, progress);
    }

    TensorFigures figures(Place place, const std::string& path, const Progress& progress) override {
        return askFor<TensorFigures>(orderOn("figures", place, path), progress);
    }

    std::vector<TopK> nearestTokens(const FloatArray& rows, int64_t count, const Progress& progress) override {
        Message question = order("nearest");
        question.fields.update({{"rows", question.putRecord(rows)}, {"count", count}});
        const Message answer = child_.ask(question, progress);
        return answer.recordsAt<TopK>(answer.fields.at("tokens"));
    }

    FloatArray embed(const std::string& text) override {
        const Message answer = child_.ask({{{"do", "embed"}, {"text", text}}});
        return answer.recordAt<FloatArray>(answer.fields.at("rows"));
    }

    TokenPieces pieces(const std::vector<int64_t>& ids) override {
        const Message answer = child_.ask({{{"do", "pieces"}, {"ids", ids}}});
        TokenPieces found;
        for (const Json& pair : answer.fields.at("pieces")) found[pair.at(0)] = answer.bytesAt(pair.at(1));
        return found;
    }

private:
    template <typename Record>
    Record askFor(const Message& question, const Progress& progress) {
        const Message answer = child_.ask(question, progress);
        return answer.recordAt<Record>(answer.fields.at("record"));
    }

    Child child_;
    TargetInfo info_;
    std::map<Path, Path> tracesThere_;  // by their paths here
};

}  // namespace

std::shared_ptr<Target> startTarget(const HostPointer& host, const Launch& launch, Message load,
                                    const Progress& progress) {
    return std::make_shared<ChildTarget>(host, launch, std::move(load), progress);
}

}  // namespace genscope
