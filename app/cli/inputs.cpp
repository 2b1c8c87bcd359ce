#include "app/cli/inputs.h"

#include <algorithm>

#include "core/base/strings.h"
#include "core/io/chat_template.h"
#include "core/io/embeddings.h"
#include "core/target/chat.h"

namespace genscope::cli {
namespace {

using Kind = InputArgument::Kind;

Segment segmentOf(const InputArgument& input, int64_t width) {
    if (input.kind == Kind::Ids) return {.ids = parseIds(input.value)};
    if (input.kind == Kind::Embeddings) return readEmbeddings(EmbeddingSource::parse(input.value), width);
    return {.kind = Segment::Kind::Text, .text = input.value, .role = input.kind == Kind::Chat ? role::kUser : ""};
}

/// Before the user's turn in each row, and so before the embeddings that open it.
void addSystemTurns(const std::string& text, std::vector<Segment>& segments) {
    std::vector<const Segment*> blocks(segments.size());
    std::ranges::transform(segments, blocks.begin(), [](const Segment& segment) { return &segment; });
    const std::vector<std::string> roles = rolesOf(blocks);
    for (int64_t index = std::ssize(segments) - 1; index >= 0; --index) {
        const int64_t row = segments[index].row;
        if (roles[index].empty() || (index > 0 && segments[index - 1].row == row && !roles[index - 1].empty()))
            continue;
        segments.insert(segments.begin() + index,
                        {.kind = Segment::Kind::Text, .row = row, .text = text, .role = role::kSystem});
    }
}

}  // namespace

bool isChat(const RunArguments& arguments) {
    return std::ranges::count(arguments.inputs, Kind::Chat, &InputArgument::kind) > 0;
}

void requireSoundInputs(const RunArguments& arguments) {
    const auto& inputs = arguments.inputs;
    if (arguments.system && !isChat(arguments)) throw InputError("--system", "it needs a user message, from --chat");
    if (inputs.empty() && !arguments.from)
        throw InputError("run", "it needs an input: --prompt, --chat, --ids or --embeds");
    if (!inputs.empty() && inputs.back().kind == Kind::NextRow) throw InputError("--next-row", "no input follows it");
}

std::vector<Segment> readInputs(const RunArguments& arguments, const ModelInfo& model,
                                std::span<const Segment> history) {
    std::vector<Segment> segments;
    int64_t row = 0;
    for (const InputArgument& input : arguments.inputs) {
        if (input.kind == Kind::NextRow) {
            ++row;
        } else {
            segments.emplace_back(segmentOf(input, model.width)).row = row;
        }
    }
    if (!isChat(arguments)) return segments;
    if (model.path.empty() || !hasChatTemplate(arguments.host->settingsOf(model.path))) {
        throw InputError(model.path.empty() ? model.name : model.path,
                         "it has no chat template, which --chat needs; give it plain text with --prompt");
    }
    if (arguments.system) addSystemTurns(*arguments.system, segments);
    return ChatTemplate(arguments.host, arguments.python.value_or(""), tokenizerFolderOf(*arguments.host, model.path),
                        arguments.trustsCode)
        .apply(std::move(segments), history);
}

}  // namespace genscope::cli
