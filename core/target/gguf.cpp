#include "core/target/gguf.h"

#include "core/target/python.h"

namespace genscope {
namespace {

template <typename Value>
std::optional<Value> unlessNull(const Json& value) {
    return value.is_null() ? std::nullopt : std::optional(value.get<Value>());
}

}  // namespace

Message GgufReader::ask(const std::string& what, const Path& file, const Path& source, const Progress& progress) {
    if (host_.find(file).kind != Found::Kind::File) throw InputError(host_.nameOf(file), "no such file");
    std::vector<std::string> modules{"gguf", "tokenizers"};
    if (what != "inspect") modules.insert(modules.end(), {"torch", "transformers"});
    if (!child_) child_ = startPython(host_, findPython(host_, python_, modules), "gguf_files");
    Message question{{{"do", what}}};
    const auto put = [&](const Path& path) {
        return question.put(host_.isRemote() && !path.empty() ? host_.find(path).path : path);
    };
    question.fields.update({{"file", put(file)}, {"source", put(source)}});
    return child_->ask(question, progress);
}

ModelInfo GgufReader::inspect(const Path& file) {
    const Message answer = ask("inspect", file, {}, {});
    return answer.recordAt<ModelInfo>(answer.fields.at("model"));
}

Conversion GgufReader::compare(const Path& source, const Path& file, const Progress& progress) {
    const Json told = ask("compare", file, source, progress).fields;
    Conversion found{.notes = told.at("notes"), .unjudged = told.at("unjudged")};
    for (const Json& each : told.at("differences")) {
        found.differences.push_back({each.at("kind"), each.at("name"), unlessNull<std::string>(each.at("a")),
                                     unlessNull<std::string>(each.at("b")), each.at("effect"), each.at("is_fault"),
                                     unlessNull<float>(each.at("rounding"))});
    }
    for (const Json& each : told.at("faults")) {
        found.faults.push_back({.rule = each.at("kind"),
                                .severity = kError,
                                .layer = unlessNull<int64_t>(each.at("layer")),
                                .part = each.at("part"),
                                .facts = each.at("facts"),
                                .cause = each.at("cause"),
                                .fix = each.at("fix")});
    }
    return found;
}

Path GgufReader::unpack(const Path& file, const Path& source, const Progress& progress) {
    const Message answer = ask("unpack", file, source, progress);
    return answer.bytesAt(answer.fields.at("folder"));
}

}  // namespace genscope
