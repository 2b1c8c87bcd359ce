#include "core/target/child_target.h"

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

class ChildTarget final : public Target {
public:
    ChildTarget(const Launch& launch, Message question, const Progress& progress) : child_(launch) {
        question.fields.update({{"do", "load"}, {"version", GENSCOPE_VERSION}});
        const Message answer = child_.ask(question, progress);
        const Json& fields = answer.fields;
        info_ = {answer.recordAt<ModelInfo>(fields.at("model")), answer.recordAt<LoadOptions>(fields.at("options")),
                 fields.at("has_tokenizer"), fields.at("gpus")};
        info_.isProgram = fields.value("is_program", false);
        if (fields.value("is_python", false)) info_.python = launch.program;
        info_.model.path = answer.bytesAt(fields.at("path"));
    }

    const TargetInfo& info() const override { return info_; }
    bool isAlive() const override { return child_.isAlive(); }

    void begin(const Path& trace, const RunOptions& options, const Path& earlier, const Progress& progress) override {
        Message question = order("begin");
        question.fields.update({{"trace", question.put(trace)},
                                {"options", question.putRecord(options)},
                                {"earlier", question.put(earlier)}});
        child_.ask(question, progress);
    }

    void end(const Path& trace) override {
        Message question = order("end");
        question.fields["trace"] = question.put(trace);
        child_.ask(question);
    }

    void prepare(Place from, const RunOptions& options, const std::vector<Segment>& inputs,
                 const Progress& progress) override {
        Message question = order("prepare", from);
        question.fields.update({{"options", question.putRecord(options)}, {"inputs", question.putRecords(inputs)}});
        child_.ask(question, progress);
    }

    Stepped step(const Tampering& tampering, const std::string& label, const Progress& progress) override {
        Message question{{{"do", "step"}, {"fault", tampering.fault}, {"label", label}}};
        Json edits = Json::array();
        for (const Edit& edit : tampering.edits) {
            edits.push_back({{"text", edit.text()},
                             {"kind", edit.kind().name},
                             {"parameters", edit.parameters()},
                             {"values", edit.values().values.empty() ? Json() : question.putRecord(edit.values())}});
        }
        question.fields["edits"] = std::move(edits);
        const Json answer = child_.ask(question, progress).fields;
        return {{answer.at("branch"), answer.at("step")},
                answer.at("end"),
                answer.value("news", ""),
                answer.value("is_judged", false),
                answer.value("status", 0)};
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
};

}  // namespace

std::shared_ptr<Target> startTarget(const Launch& launch, Message load, const Progress& progress) {
    return std::make_shared<ChildTarget>(launch, std::move(load), progress);
}

}  // namespace genscope
