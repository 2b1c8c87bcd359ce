#include "core/check/sizes.h"

#include <algorithm>
#include <set>

#include <fmt/format.h>

namespace genscope {
namespace {

struct KnownSize {
    int64_t value;
    std::string meaning;
};
using KnownSizes = std::vector<KnownSize>;

void addSizesOfStep(const Evidence& seen, KnownSizes& known) {
    const StepRecord& step = seen.step;
    const int64_t past = seen.sequences().empty() ? step.past : std::max(step.past, seen.sequences()[0].past);
    if (step.fed > 0) known.push_back({step.fed, "the number of positions fed"});
    if (step.fed > 0) known.push_back({step.rows, "the batch size"});
    known.push_back({past, "the cache's length"});
    if (past > 0 && step.fed > 0) known.push_back({past + step.fed, "the cache's length plus the positions fed"});
    const StepRecord* last = seen.ledger.recent(0);
    if (last == nullptr) return;
    if (last->rows != step.rows || step.fed == 0)
        known.push_back({last->rows, fmt::format("the batch size of step {}", last->step)});
    if (last->past + last->fed != past)
        known.push_back({last->past + last->fed, fmt::format("the sequence's length after step {}", last->step)});
}

void addSizesOfRequest(const Evidence& seen, const Request& request, KnownSizes& known) {
    const int64_t prompts = std::ssize(request.prompts);
    const int64_t rows = seen.step.rows;
    if (prompts == 0) return;
    known.push_back({std::ssize(request.prompts[0].ids), "the prompt's length"});
    if (!request.inferred && prompts < rows) {
        known.push_back({prompts, "the number of prompts, before they were repeated for beams or samples"});
        known.push_back({rows * rows / prompts, "the batch size if it is repeated for beams or samples twice"});
    }
    if (const RequestAttachment* media = findMedia(request.attachments)) {
        known.push_back({countPlaceholders(request, seen.model, media->kind),
                         fmt::format("the number of {} placeholders in the prompt", media->kind)});
    }
}

void addSizesOfModel(const ModelInfo& model, int64_t layer, KnownSizes& known) {
    static const std::map<std::string, std::string> kOfModules{
        {"heads", "the number of query heads"}, {"kv_heads", "the number of KV heads"}, {"head_dim", "the head size"}};
    known.push_back({model.context.value_or(0), "the model's context length"});
    known.push_back({model.width, "the hidden size"});
    known.push_back({model.vocabulary, "the vocabulary size"});
    if (!Range{0, std::ssize(model.layers)}.contains(layer)) return;
    known.push_back({model.layers[layer].window.value_or(0), "the sliding window"});
    for (const ModuleInfo& block : model.layers[layer].blocks) {
        for (const auto& [name, value] : block.sizes) {
            if (const auto found = kOfModules.find(name); found != kOfModules.end())
                known.push_back({value, found->second});
        }
    }
}

}  // namespace

int64_t countPlaceholders(const Request& request, const ModelInfo& model, const std::string& kind) {
    int64_t count = 0;
    for (const Prompt& prompt : request.prompts) {
        count += std::ranges::count_if(prompt.ids, [&](int64_t id) {
            const Placeholder* placeholder = findPlaceholder(model.tokens, id);
            return placeholder != nullptr && placeholder->kind == kind;
        });
    }
    return count;
}

std::vector<std::string> explainSizes(const Evidence& seen, const Request* request, std::span<const int64_t> sizes) {
    KnownSizes known;
    addSizesOfStep(seen, known);
    if (request != nullptr) addSizesOfRequest(seen, *request, known);
    addSizesOfModel(seen.model, seen.step.error ? seen.step.error->layer.value_or(0) : 0, known);
    std::vector<std::string> lines;
    std::set<int64_t> told{0, 1};  // too many things have these sizes
    for (const int64_t size : sizes) {
        if (!told.insert(size).second) continue;
        std::vector<std::string> meanings;
        for (const KnownSize& each : known) {
            if (each.value == size && std::ranges::count(meanings, each.meaning) == 0) meanings.push_back(each.meaning);
        }
        if (!meanings.empty()) lines.push_back(fmt::format("{} is {}", size, fmt::join(meanings, ", or ")));
    }
    return lines;
}

}  // namespace genscope
