#include "core/target/child_target.h"

namespace genscope {
namespace {

Message order(const char* what, Place place = {}) {
    return {{{"do", what}, {"branch", place.branch}, {"step", place.step}}};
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
        Message question{{{"do", "step"}, {"fault", tampering.fault}, {"edits", tampering.edits}, {"label", label}}};
        Json& read = question.fields["read"] = Json::array();
        for (const std::string& text : tampering.edits) {
            const Edit edit(text);
            read.push_back(Json::array({edit.kind().name, edit.values()}));
        }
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

    void pin(Place place, const PinnedTensor& tensor) override {
        Message question = order("pin", place);
        question.fields["tensor"] = question.putRecord(tensor);
        child_.ask(question);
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
    Child child_;
    TargetInfo info_;
};

}  // namespace

std::shared_ptr<Target> startTarget(const Launch& launch, Message load, const Progress& progress) {
    return std::make_shared<ChildTarget>(launch, std::move(load), progress);
}

}  // namespace genscope
