#include <csignal>

#include "app/engine/commands.h"
#include "core/base/log.h"
#include "core/base/strings.h"
#include "core/engine/generate/inspection.h"
#include "core/engine/generate/restart.h"
#include "core/engine/generate/step_capture.h"
#include "core/target/answering.h"

namespace genscope::cli {
namespace {

Place placeOf(const Exchange& asked) {
    return {asked["branch"], asked["step"]};
}

class Server {
public:
    void handle(const Exchange& asked) {
        static const std::map<std::string, void (Server::*)(const Exchange&)> handlers{
            {"load", &Server::load},       {"begin", &Server::begin},     {"end", &Server::end},
            {"prepare", &Server::prepare}, {"step", &Server::step},       {"inspect", &Server::inspect},
            {"attach", &Server::attach},   {"items", &Server::items},     {"tensor", &Server::tensor},
            {"read", &Server::read},       {"figures", &Server::figures}, {"nearest", &Server::nearest},
            {"embed", &Server::embed},     {"pieces", &Server::pieces},   {"logits", &Server::logits}};
        (this->*handlers.at(asked["do"]))(asked);
    }

private:
    Session& session() { return *sessions_.at(sessions_.size() - 1).second; }

    void load(const Exchange& asked) {
        if (asked["version"] != GENSCOPE_VERSION)
            throw InputError("genscope-engine", "it is version " GENSCOPE_VERSION
                                                ", but the program that started it is a different version");
        const auto options = asked.record<LoadOptions>("options");
        if (const Json given = asked.question.fields.value("verifies", Json()); given.is_boolean())
            verifies_ = given.get<bool>();
        model_ = loadModel(asked.bytes("model"), asked["stand_ins"] ? usableHere(options) : options, asked.progress);
        Message& answer = asked.answer;
        answer.fields.update({{"model", answer.putRecord(model_->info)},
                              {"path", answer.put(model_->info.path)},
                              {"options", answer.putRecord(model_->options)},
                              {"has_tokenizer", model_->tokenizer.has_value()},
                              {"gpus", model_->decoder->firstDevice().isCuda ? cudaDeviceCount() : 0}});
    }

    void begin(const Exchange& asked) {
        constexpr int64_t kMostForCheckpoints = int64_t{1} << 30;
        const int64_t budget = std::min(kMostForCheckpoints, availableMemory(model_->decoder->firstDevice()) / 4);
        auto made =
            std::make_unique<Session>(model_, asked.record<RunOptions>("options"), asked.bytes("trace"), budget);
        if (verifies_ != false) made->setReference(!verifies_);
        made->openTrace();
        if (!asked.bytes("earlier").empty()) made->adopt(asked.bytes("earlier"), asked.progress);
        capture_.reset();
        sessions_.emplace_back(asked.bytes("trace"), std::move(made));
    }

    void end(const Exchange& asked) {
        capture_.reset();
        std::erase_if(sessions_, [&](const auto& each) { return each.first == asked.bytes("trace"); });
    }

    void prepare(const Exchange& asked) {
        session().goTo(placeOf(asked), asked.progress);
        if (asked["resumes"]) session().loop().resume();
        session().loop().setOptions(asked.record<RunOptions>("options"));
        session().loop().append(asked.question.recordsAt<Segment>(asked["inputs"]));
    }

    /// The step has been taken, so a cancellation ends only the pass.
    bool verifyIfDue(const Progress& progress) {
        try {
            return session().isReferenceDue() && !session().verify(progress).empty();
        } catch (const Cancelled&) {
            return false;
        }
    }

    void step(const Exchange& asked) {
        using enum Stepped::End;
        Tampering tampering{asked["fault"]};
        for (const Json& edit : asked["edits"]) {
            const Json& values = edit.at("values");
            tampering.edits.emplace_back(edit.at("text").get<std::string>(),
                                         values.is_null() ? FloatArray() : asked.question.recordAt<FloatArray>(values));
        }
        auto [record, logits] = session().step(tampering, asked.progress, asked["label"]);
        logits_ = {{record.rows, std::ssize(logits) / record.rows}, std::move(logits)};
        const bool isEos = std::ranges::count(record.rowRecords, "eos", &RowRecord::stop) > 0;
        asked.answer.fields.update({{"is_judged", verifyIfDue(asked.progress)},
                                    {"branch", session().place().branch},
                                    {"step", session().place().step},
                                    {"end", record.failed                  ? Failed
                                            : !session().loop().finished() ? None
                                            : isEos                        ? Eos
                                                                           : Limit}});
    }

    void logits(const Exchange& asked) { asked.answer.fields["logits"] = asked.answer.putRecord(logits_); }

    void inspect(const Exchange& asked) {
        const Focus focus{asked["row"], asked["layer"], asked["head"]};
        asked.answer.fields["tensors"] =
            asked.answer.putRecords(inspectStep(session(), placeOf(asked), focus, asked.progress));
    }

    void attach(const Exchange& asked) {
        const std::string& bytes = asked.question.bytesAt(asked["record"].at(1));
        Attached row{asked["kind"], {asked.question.bytesAt(asked["record"].at(0))}};
        row.encoded.floats.resize(bytes.size() / sizeof(float));
        std::ranges::copy(std::as_bytes(std::span(bytes)).first(row.encoded.floats.size() * sizeof(float)),
                          std::as_writable_bytes(std::span(row.encoded.floats)).begin());
        session().attach(placeOf(asked), row, asked["tokens"].get<std::vector<int64_t>>());
    }

    /// Runs the step again, unless what was kept of it the last time will do.
    StepCapture& captureOf(const Exchange& asked, const std::vector<std::string>& wanted = {}) {
        constexpr int64_t kMostKept = int64_t{1} << 29;
        const auto isKept = [this](const std::string& path) { return capture_->values(path).has_value(); };
        if (capture_ && captured_ == placeOf(asked) && std::ranges::all_of(wanted, isKept)) return *capture_;
        capture_.reset();
        auto made = std::make_unique<StepCapture>(model_, wanted, std::min(kMostKept, availableMemory({}) / 4));
        session().revisit(placeOf(asked), made->observer(), asked.progress);
        made->finish(session().trace().steps()[placeOf(asked).step]);
        captured_ = placeOf(asked);
        return *(capture_ = std::move(made));
    }

    HeldTensor valuesOf(const Exchange& asked) {
        return captureOf(asked, {asked["path"]}).values(asked["path"]).value();
    }

    void items(const Exchange& asked) { asked.reply(captureOf(asked).items()); }
    void tensor(const Exchange& asked) { asked.reply(captureOf(asked, {asked["path"]}).item(asked["path"])); }
    void figures(const Exchange& asked) { asked.reply(valuesOf(asked).figures(asked.progress)); }

    void read(const Exchange& asked) {
        TensorWindow window;
        for (const Json& axis : asked["window"]) window.push_back({{axis.at(0), axis.at(1)}, axis.at(2)});
        asked.reply(valuesOf(asked).read(window, asked.progress));
    }

    void nearest(const Exchange& asked) {
        asked.answer.fields["tokens"] = asked.answer.putRecords(
            nearestTokens(*model_, asked.record<FloatArray>("rows"), asked["count"], asked.progress));
    }

    void embed(const Exchange& asked) {
        const std::string text = asked["text"];
        const std::vector<int64_t> ids = model_->tokenizer ? model_->tokenizer->encode(text, false) : parseIds(text);
        if (ids.empty()) throw InputError("the text", "it has no tokens");
        asked.answer.fields["rows"] = asked.answer.putRecord(model_->decoder->embeddingsOf(ids));
    }

    void pieces(const Exchange& asked) {
        Json found = Json::array();
        for (const int64_t id : asked["ids"]) {
            if (auto piece = model_->tokenizer ? model_->tokenizer->piece(id) : std::nullopt)
                found.push_back({id, asked.answer.put(std::move(*piece))});
        }
        asked.answer.fields["pieces"] = found;
    }

    std::shared_ptr<const LoadedModel> model_;
    std::optional<bool> verifies_;  // if it is not said, it does within a budget of time
    std::unique_ptr<StepCapture> capture_;
    Place captured_;
    FloatArray logits_;                                                       // of the last step
    std::vector<std::pair<std::string, std::unique_ptr<Session>>> sessions_;  // by their traces
};

}  // namespace

int serve() {
    // Ctrl-C reaches the whole group. The parent's end then closes the channel, and the traces are closed in order.
    std::signal(SIGINT, SIG_IGN);
    const Channel channel(kChannelDescriptor);
    log::listen([&](std::string_view line) { channel.send({{{"is", "log"}, {"text", line}}}); });
    Server server;
    answerAll(channel, [&](const Exchange& asked) { server.handle(asked); });
    log::listen({});
    return 0;
}

}  // namespace genscope::cli
