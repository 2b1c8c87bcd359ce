#include "core/target/gguf.h"

#include "core/target/python.h"

namespace genscope {
namespace {

Message askAboutGguf(const GgufReader& reader, const char* what, const Path& file, const Path& source,
                     bool needsTransformers, const Progress& progress) {
    Host& host = reader.host;
    if (host.find(file).kind != Found::Kind::File) throw InputError(host.nameOf(file), "no such file");
    std::vector<std::string> modules{"gguf", "tokenizers"};
    if (needsTransformers) modules.insert(modules.end(), {"torch", "transformers"});
    Message question{{{"do", what}}};
    const auto put = [&](const Path& path) {
        return question.put(host.isRemote() && !path.empty() ? host.find(path).path : path);
    };
    question.fields.update({{"file", put(file)}, {"source", put(source)}});
    return startPython(host, findPython(host, reader.python, modules), "gguf_files")->ask(question, progress);
}

template <typename Value>
std::optional<Value> unlessNull(const Json& value) {
    return value.is_null() ? std::nullopt : std::optional(value.get<Value>());
}

}  // namespace

ModelInfo GgufReader::inspect(const Path& file) const {
    const Message answer = askAboutGguf(*this, "inspect", file, {}, false, {});
    return answer.recordAt<ModelInfo>(answer.fields.at("model"));
}

Conversion GgufReader::compare(const Path& source, const Path& file, const Progress& progress) const {
    const Json told = askAboutGguf(*this, "compare", file, source, true, progress).fields;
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

Path GgufReader::unpack(const Path& file, const Path& source, const Progress& progress) const {
    const Message answer = askAboutGguf(*this, "unpack", file, source, true, progress);
    return answer.bytesAt(answer.fields.at("folder"));
}

}  // namespace genscope
