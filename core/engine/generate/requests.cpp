#include "core/engine/generate/requests.h"

#include <fmt/format.h>

#include "kernels/cpu/kernels.h"

namespace genscope {
namespace {

Prompt promptOf(const Sequence& sequence, int64_t row) {
    Prompt prompt;
    for (const Item& item : sequence.row(row)) {
        prompt.ids.push_back(item.id);
        if (item.origin != Origin::Embedding) continue;
        const std::span<const float> values = sequence.embeddingOf(item);
        kernels::Summary summary{};
        kernels::cpu::summarize({values.data(), nullptr, 1, std::ssize(values), 1}, &summary);
        prompt.digests.push_back(Digest{summary.digest});
    }
    return prompt;
}

std::map<std::string, std::string> settingsOf(const Sampling& sampling) {
    std::map<std::string, std::string> settings;
    if (sampling.temperature) settings["temperature"] = fmt::to_string(*sampling.temperature);
    if (sampling.topK) settings["top_k"] = fmt::to_string(*sampling.topK);
    if (sampling.topP) settings["top_p"] = fmt::to_string(*sampling.topP);
    if (sampling.repetitionPenalty) settings["repetition_penalty"] = fmt::to_string(*sampling.repetitionPenalty);
    return settings;
}

}  // namespace

std::vector<Request> newRequests(const Loop& loop, const StepRecord& step, int64_t earlierSegments) {
    const RunOptions& options = loop.options();
    std::vector<Request> requests;
    for (const SequenceRecord& fed : step.sequences) {
        const int64_t id = fed.request.value_or(-1);
        if (id < earlierSegments) continue;
        Request& request = requests.emplace_back(Request{id, step.step});
        request.prompts.push_back(promptOf(loop.state().sequence, fed.row));
        request.given = request.settings = settingsOf(options.sampling);
        if (!options.ignoreEos) request.eosIds = loop.model().info.eosIds;
        request.maxNewTokens = options.maxNewTokens;
    }
    return requests;
}

}  // namespace genscope
