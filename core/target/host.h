#pragma once

#include "core/target/process.h"

namespace genscope {

/// The way to a host has failed.
class LinkLost : public std::runtime_error {
public:
    using std::runtime_error::runtime_error;
};

/// Where a machine keeps its programs.
struct Surroundings {
    std::map<std::string, std::string> variables;  // those of its environment that say so
    Path ownFolder;                                // where genscope's programs would be
    Path package;                                  // genscope's Python package
    Path namedPython;                              // the one that the user has named for a host
    std::vector<Path> otherPythons;                // to try last
};

/// What lies at a path.
struct Found {
    enum class Kind : std::uint8_t { Nothing, File, Folder };

    Path path;  // absolute
    Kind kind = Kind::Nothing;
};

/// The machine that models and scripts run on: this one, or one that ssh reaches. Any thread may call it. Paths are
/// that machine's, unless it says otherwise.
class Host {
public:
    virtual ~Host() = default;

    /// As the user gave it to ssh. Empty for this machine.
    virtual std::string name() const = 0;
    bool isRemote() const { return !name().empty(); }
    /// "HOST:PATH", or the path alone for this machine.
    std::string nameOf(const Path& path) const { return (isRemote() ? name() + ":" : "") + path.string(); }

    /// Unless it is connected already. All that follows throws if it is not.
    virtual void connect(const Progress& /*progress*/) {}

    virtual std::unique_ptr<Process> start(const Launch& launch) = 0;
    /// Passes on a Ctrl-C, which reaches the children of this process by itself.
    virtual void interrupt() {}
    /// Whether a process that a program has started is still running, after that program has ended.
    virtual bool hasLeftovers() = 0;

    /// In bytes, and not a GPU's.
    virtual int64_t availableMemory() = 0;
    virtual Surroundings surroundings() = 0;
    /// Those that can be run, in their order.
    virtual std::vector<Path> programsAmong(const std::vector<Path>& files) = 0;
    virtual Found find(const Path& path) = 0;

    /// See `findModelFolder`. The path is absolute, and an empty name is the built-in model. A GGUF file is unpacked.
    virtual Path modelFolder(const std::string& model) = 0;
    /// See the function of this name in core/io.
    virtual Path folderWith(const Path& model, const char* name) = 0;
    /// A folder of this machine with that model's JSON files and templates. Its tokenizer.json, which is large, may be
    /// there only `withVocabulary`.
    virtual Path settingsOf(const Path& model, bool /*withVocabulary*/ = false, const Progress& /*progress*/ = {}) {
        return model;
    }
    /// For checkpoints whose weights cannot be read from here: whether those files are known to be the same.
    virtual bool haveSameWeights(const Path& /*a*/, const Path& /*b*/, const Progress& /*progress*/) { return false; }
};

using HostPointer = std::shared_ptr<Host>;

const HostPointer& thisMachine();

/// A path, or a name on the PATH. Empty if it is neither. Relative folders of the PATH are skipped.
Path findProgram(Host& host, const std::string& name);

/// The folder of the program that is running.
Path ownFolder();

}  // namespace genscope
