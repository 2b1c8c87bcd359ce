#pragma once

#include "core/base/scratch.h"
#include "core/ssh/login.h"
#include "core/target/host.h"

namespace genscope::ssh {

class Link;

/// A machine that the user's ssh reaches. It connects when it is told to, and again after a loss.
class RemoteHost final : public Host {
public:
    struct Entry {
        std::string name;
        bool isFolder = false;
    };
    struct Listing {
        Path folder;
        std::vector<Entry> entries;       // folders first, and without hidden ones
        std::vector<std::string> models;  // in its Hugging Face cache
    };
    /// A trace of the host's, copied to this machine. While this lives, the copy keeps up with the original.
    struct Followed {
        Path copy;
        std::shared_ptr<void> subscription;
    };

    RemoteHost(Address address, Prompter prompter) : address_(std::move(address)), prompter_(std::move(prompter)) {}

    const Address& address() const { return address_; }
    bool isConnected() const;
    /// Why the last connection was lost, in a sentence. Empty if it holds, or if there has been none.
    std::string loss() const;

    std::string name() const override { return address_.host; }
    void connect(const Progress& progress) override;
    std::unique_ptr<Process> start(const Launch& launch) override;
    void interrupt() override;
    bool hasLeftovers() override;
    int64_t availableMemory() override;
    Surroundings surroundings() override;
    std::vector<Path> programsAmong(const std::vector<Path>& files) override;
    Found find(const Path& path) override;
    Path modelFolder(const std::string& model) override;
    Path folderWith(const Path& model, const char* name) override;
    Path settingsOf(const Path& model, bool withVocabulary, const Progress& progress) override;
    bool haveSameWeights(const Path& a, const Path& b, const Progress& progress) override;

    Listing list(const Path& folder, const Progress& progress);
    /// Empty unless it is a Python file of a size to be read.
    std::string sourceOf(const Path& file, const Progress& progress);
    /// A trace, with those of its run's other processes, or a report's zip. The copies go into that folder here.
    Followed follow(const Path& trace, const Path& folder, const Progress& progress);

private:
    std::shared_ptr<Link> link() const;
    Message askAbout(const char* what, const Path& path, const Json& more = Json::object(),
                     const Progress& progress = {});
    void download(const Path& file, const Path& target, const Progress& progress);

    Address address_;
    Prompter prompter_;
    std::mutex connecting_;
    mutable std::mutex lock_;
    std::shared_ptr<Link> link_;
    ScratchFolder scratch_;
    std::atomic<int64_t> copies_ = 0;
};

}  // namespace genscope::ssh
