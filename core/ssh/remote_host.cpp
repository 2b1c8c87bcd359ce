#include "core/ssh/remote_host.h"

#include <fstream>
#include <regex>

#include "core/base/home.h"
#include "core/base/mapped_file.h"
#include "core/ssh/remote_process.h"
#include "core/target/gguf.h"

namespace genscope::ssh {
namespace {

Path pathIn(const Message& answer, const char* field) {
    return answer.bytesAt(answer.fields.at(field));
}

std::vector<Path> pathsIn(const Message& answer, const char* field) {
    std::vector<Path> paths;
    for (const Json& number : answer.fields.at(field)) paths.emplace_back(answer.bytesAt(number));
    return paths;
}

}  // namespace

std::shared_ptr<Link> RemoteHost::link() const {
    const std::scoped_lock lock(lock_);
    if (!link_) throw InputError(name(), "genscope is not connected to it");
    return link_;
}

bool RemoteHost::isConnected() const {
    const std::scoped_lock lock(lock_);
    return link_ && link_->loss().empty();
}

std::string RemoteHost::loss() const {
    const std::scoped_lock lock(lock_);
    return link_ ? link_->loss() : "";
}

void RemoteHost::connect(const Progress& progress) {
    const std::scoped_lock turn(connecting_);
    if (isConnected()) return;
    auto fresh = std::make_shared<Link>(address_, prompter_, progress);
    const std::scoped_lock lock(lock_);
    link_.swap(fresh);
}

/// A trace has ~ for the host's home, and its reader has put this machine's in its place. So the host is given both.
Message RemoteHost::askAbout(const char* what, const Path& path, const Json& more, const Progress& progress) {
    Message request{more};
    request.fields.update(
        {{"do", what}, {"path", request.put(path)}, {"or", request.put(withHomeShortened(path.string()))}});
    return link()->ask(std::move(request), progress);
}

std::unique_ptr<Process> RemoteHost::start(const Launch& launch) {
    return startThere(link(), launch);
}

void RemoteHost::interrupt() {
    link()->send({{{"do", "interrupt"}}});
}

bool RemoteHost::hasLeftovers() {
    return link()->ask({{{"do", "leftovers"}}}).fields.at("has_any");
}

int64_t RemoteHost::availableMemory() {
    return link()->ask({{{"do", "memory"}}}).fields.at("bytes");
}

Surroundings RemoteHost::surroundings() {
    const std::shared_ptr<Link> held = link();
    const Message& told = held->greeting();
    Surroundings there{told.fields.at("variables"), pathIn(told, "own_folder"), pathIn(told, "package")};
    if (!address_.python.empty()) there.namedPython = pathIn(told, "python");
    there.otherPythons = pathsIn(told, "other_pythons");
    return there;
}

std::vector<Path> RemoteHost::programsAmong(const std::vector<Path>& files) {
    Message request{{{"do", "programs"}, {"paths", Json::array()}}};
    for (const Path& file : files) request.fields["paths"].push_back(request.put(file));
    return pathsIn(link()->ask(std::move(request)), "paths");
}

Found RemoteHost::find(const Path& path) {
    const Message answer = askAbout("find", path);
    return {pathIn(answer, "path"), answer.fields.at("kind")};
}

Path RemoteHost::modelFolder(const std::string& model) {
    if (model.empty()) throw InputError(name(), "the built-in model runs there only in genscope-engine. Name a model");
    if (Path(model).extension() == ".gguf") return GgufReader{*this}.unpack(model, {}, {});
    return pathIn(askAbout("model", model), "path");
}

Path RemoteHost::folderWith(const Path& model, const char* name) {
    return pathIn(askAbout("folder_with", model, {{"name", name}}), "path");
}

Path RemoteHost::settingsOf(const Path& model, bool withVocabulary, const Progress& progress) {
    if (model.empty()) return model;
    const Message answer = askAbout("settings", model, {{"with_vocabulary", withVocabulary}}, progress);
    // Messages about these files then end in a name that the user knows.
    Path copy =
        scratch_.path() / std::to_string(++copies_) / ("copy of " + (model / "").parent_path().filename().string());
    std::filesystem::create_directories(copy);
    for (const auto& [file, number] : answer.fields.at("files").items()) {
        const Path name = Path(file).filename();
        if (name.extension() == ".json" || name.extension() == ".jinja")
            replaceFile(copy / name, {answer.bytesAt(number)});
    }
    return copy;
}

bool RemoteHost::haveSameWeights(const Path& a, const Path& b, const Progress& progress) {
    Message request{{{"do", "compare_weights"}}};
    request.fields.update({{"a", request.put(a)}, {"b", request.put(b)}});
    return link()->ask(std::move(request), progress).fields.at("are_same");
}

RemoteHost::Listing RemoteHost::list(const Path& folder, const Progress& progress) {
    const Message answer = askAbout("list", folder, Json::object(), progress);
    Listing listing{pathIn(answer, "path"), {}, answer.fields.at("models")};
    for (const Path& name : pathsIn(answer, "folders")) listing.entries.push_back({name, true});
    for (const Path& name : pathsIn(answer, "files")) listing.entries.push_back({name, false});
    return listing;
}

std::string RemoteHost::sourceOf(const Path& file, const Progress& progress) try {
    constexpr int64_t kMostBytes = 1 << 20;
    if (file.extension() != ".py") return "";
    const Message answer = askAbout("read", file, {{"offset", 0}, {"count", kMostBytes}}, progress);
    return answer.fields.at("size") <= kMostBytes ? answer.blobs.at(0) : "";
} catch (const InputError&) {
    return "";
}

void RemoteHost::download(const Path& file, const Path& target, const Progress& progress) {
    constexpr int64_t kPartBytes = int64_t{1} << 23;
    createFile(target, {}, kOwnerOnly);
    std::ofstream out(target, std::ios::binary);
    for (int64_t offset = 0, size = 1; offset < size; offset += kPartBytes) {
        const Message answer = askAbout("read", file, {{"offset", offset}, {"count", kPartBytes}});
        size = answer.fields.at("size");
        if (!(out << answer.blobs.at(0)).flush())
            throw InputError(nameOf(file), "it is too large for the free space in the temporary folder");
        report(progress, static_cast<double>(offset), static_cast<double>(size));
    }
}

RemoteHost::Followed RemoteHost::follow(const Path& trace, const Path& folder, const Progress& progress) {
    static const std::regex kRunAndSuffix(std::string("(.+?)") + kMemberSuffix);
    const std::string stem = trace.stem();
    std::smatch parts;
    if (!std::regex_match(stem, parts, kRunAndSuffix)) throw InputError(nameOf(trace), "no such trace");
    const Path run = folder / (parts.str(1) + trace.extension().string());
    const std::shared_ptr<Link> held = link();
    const int64_t mirror = held->mirrorAt(run, false);
    const auto forget = [held, mirror](void*) {
        held->forgetMirror(mirror, "it was copied from its host while it was being written");
    };
    Followed followed{folder / trace.filename(), {held.get(), forget}};
    const Json asked{{"mirror", mirror}, {"suffix", stem.substr(parts.length(1))}};
    if (!askAbout("follow", trace, asked, progress).fields.at("is_followed")) download(trace, followed.copy, progress);
    return followed;
}

}  // namespace genscope::ssh
