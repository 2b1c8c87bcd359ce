#pragma once

#include <span>

#include "core/target/child.h"
#include "core/trace/reader.h"

/// Chat turns, and the ids that a model's template makes of them. A turn is a run of segments with the same role.
namespace genscope {

namespace role {

inline constexpr const char* kSystem = "system";
inline constexpr const char* kUser = "user";
inline constexpr const char* kAssistant = "assistant";
/// Of a segment that holds only what the template wrote, as there is next to an embedding block.
inline constexpr const char* kTemplate = "template";

}  // namespace role

/// The turn that each of these blocks, in order of row, belongs to. Embeddings without a role join the turn beside
/// them, and the user's if there is a choice. Other blocks without one join a turn only if they lie between two.
std::vector<std::string> rolesOf(std::span<const Segment* const> blocks);

/// Whether they hold turns that have not been through the template yet.
bool needsTemplate(std::span<const Segment> inputs);

/// All that was given and generated up to `lastStep`, in order. What was generated has no role.
std::vector<Segment> historyOf(const TraceReader& trace, int64_t lastStep);

/// Where the host has that model's tokenizer, which an adapter may leave to its base.
Path tokenizerFolderOf(Host& host, const Path& model);

/// A model's chat template, which transformers applies in a child Python. That is started on first use, and kept.
class ChatTemplate {
public:
    /// An empty `python` is found.
    ChatTemplate(HostPointer host, std::string python, Path folder, bool trustsCode = false)
        : host_(std::move(host)), python_(std::move(python)), folder_(std::move(folder)), trustsCode_(trustsCode) {}

    bool isFor(const HostPointer& host, const std::string& python, const Path& folder) const {
        return host == host_ && python == python_ && folder == folder_;
    }

    /// The segments to feed after `history`, which end with the generation prompt. A text keeps its words and its role,
    /// and its ids take in the markup around it, so clearing them and dropping `role::kTemplate` undoes this.
    std::vector<Segment> apply(std::vector<Segment> inputs, std::span<const Segment> history = {},
                               const Progress& progress = {});

private:
    std::vector<Segment> render(std::span<const Segment> turns, std::span<const Segment* const> earlier,
                                const Progress& progress);
    Child& child();

    HostPointer host_;
    std::string python_;
    Path folder_;
    bool trustsCode_;
    std::unique_ptr<Child> child_;
};

}  // namespace genscope
