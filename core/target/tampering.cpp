#include "core/target/tampering.h"

#include <charconv>
#include <cmath>
#include <regex>

#include <fmt/format.h>

#include "core/base/shape.h"
#include "core/base/strings.h"

namespace genscope {

const std::vector<Fault>& allFaults() {
    static const std::vector<Fault> faults{
        {"refeed-single-embedding",
         "The loop treats any step with as many positions as embedding rows as prefill, so a lone one-row prefix is "
         "fed again at every step",
         "input-continuity", "any other input"},
        {"prefill-positions-from-ids", "Positions are counted from the token ids, leaving out the embedding rows",
         "position-count", "no embeddings"},
        {"full-positions-on-decode", "A one-token step is given every position so far", "position-count", "no cache"},
        {"nested-mask-on-host", "Inputs are moved to the device, but not the masks inside the dict of layer types",
         "device-mismatch", "all layers on the host"},
        {"cache-heads-ignore-plan", "A static cache is made early with KV heads ÷ devices, whatever the plan",
         "cache-shape", "a dynamic cache, or a plan that leaves k_proj's output sharded"},
        {"unsliced-restart", "Continuing from a filled cache feeds the whole sequence again", "input-continuity",
         "no restart"},
        {"slice-wrong-axis", "Three-axis positions (M-RoPE) are cut on the second axis, not the last", "position-count",
         "two-axis positions"},
        {"inputs-mutated-in-place", "A step advances its caller's positions in place", "input-mutated", ""},
        {"decode-shape-frozen", "A warm-up fixes the SSM's metadata at length 1, so a longer step fails",
         "frozen-shape", "no SSM layer, or one position a step"},
        {"positions-count-padding", "Positions count the padding too", "position-continuity",
         "no padding, or no learned positions"},
        {"mask-aligned-top-left", "The causal mask of a multi-token step ignores the cached keys", "mask-causality",
         "unchunked prefill"},
        {"window-off-by-one", "The sliding window is one key too wide", "mask-causality",
         "a context within the window"},
        {"state-dropped-between-chunks", "Each multi-token step starts the SSM from zero", "state-continuity",
         "unchunked prefill"},
        {"padding-enters-state", "Padding is not masked out of the SSM", "mask-padding", "no padding"},
        {"embeddings-never-injected",
         "The ids hold a placeholder for each embedding row, and the rows are never put in", "attachment-delivery",
         "no embeddings"},
        {"new-turn-taken-for-decode",
         "Any step with a filled cache feeds only the last token, so a new turn is skipped", "input-continuity",
         "no restart"},
        {"padding-mask-only-at-prefill", "Later steps are given no mask, and attend to the padding", "mask-padding",
         "no padding"},
        {"eos-never-tested", "The loop continues past the end of the sequence", "stop-condition", "no EOS generated"},
        {"temperature-dropped", "The temperature never reaches the sampler", "generation-settings", "greedy decoding"},
    };
    return faults;
}

const Fault& faultNamed(const std::string& name) {
    std::vector<const char*> names;
    for (const Fault& fault : allFaults()) {
        if (fault.name == name) return fault;
        names.push_back(fault.name);
    }
    throw InputError(name, fmt::format("no such fault; the faults are {}", fmt::join(names, ", ")));
}

const std::vector<Edit::Kind>& Edit::kinds() {
    constexpr Parameter kRow{"row", "The row of the batch", "0"};
    constexpr Parameter kIndex{"index", "Which of the positions that the step feeds; -1 is the last", "-1"};
    constexpr Parameter kSlot{"slot", "The cache slot of the key", ""};
    constexpr Parameter kLayer{"layer", "The layer's number", ""};
    constexpr Parameter kPart{"part", "The module whose output is changed, such as model.layers.3.mlp", ""};
    static const std::vector<Kind> all{
        {"shift-position", "Add to one position", {{"by", "How much to add", "1"}, kIndex, kRow}},
        {"repeat-position", "Give one token the same position as the token before it", {kIndex, kRow}},
        {"hide-key", "Hide a key from one query", {kSlot, kIndex, kRow}},
        {"reveal-key", "Let one query see a key", {kSlot, kIndex, kRow}},
        {"zero-state", "Zero one head's recurrent state", {kLayer, {"head", "The head's number", "0"}, kRow}},
        {"zero-slot", "Zero one slot of a layer's keys and values", {kLayer, kSlot, kRow}},
        {"leave-input",
         "Leave an input on another device",
         {{"input", "Its path, as the step's inputs list it", ""}, {"device", "The device to leave it on", "cpu:1"}}},
        {"choose", "Choose this token, whatever the logits", {{"token", "Its id", ""}, kRow}},
        {"silence-head",
         "Silence an attention head, from this step on",
         {kLayer, {"head", "The head's number", ""}},
         true},
        {"silence-part", "Silence a part of the model, from this step on", {kPart}, true},
        {"silence-row",
         "Silence one of the embedding rows that this step feeds",
         {{"index", "Which of them, counted from 0", ""}}},
        {"steer",
         "Add a steering vector to a part's output, from this step on",
         {kPart, {"from", "The file that holds the vector", ""}, {"scale", "What to multiply it by", "1"}},
         true,
         true},
        {"patch",
         "Patch a part's output in from another branch, or a file",
         {kPart, {"from", "Where its values come from", ""}},
         false,
         true},
    };
    return all;
}

Edit::Edit(std::string text, FloatArray values)
    : text_(std::move(text)), values_(std::make_shared<const FloatArray>(std::move(values))) {
    // A file's name may hold blanks and commas, so it runs up to the next parameter.
    static const std::regex file(R"( from=(.*?)(?= +(?:part|scale)=|$))");
    constexpr size_t kMostLetters = 4096;
    if (text_.size() > kMostLetters) throw InputError("an edit", "it is too long");
    std::smatch named;
    const bool hasFile = std::regex_search(text_, named, file);
    std::vector<std::string> words = splitList(hasFile ? named.prefix().str() + named.suffix().str() : text_);
    if (hasFile) words.push_back("from=" + named.str(1));
    std::vector<const char*> names;
    for (const Kind& kind : kinds()) {
        if (!words.empty() && words[0] == kind.name) kind_ = &kind;
        names.push_back(kind.name);
    }
    if (kind_ == nullptr) refuse(fmt::format("no such edit; the edits are {}", fmt::join(names, ", ")));
    names.clear();
    for (const Parameter& parameter : kind_->parameters) {
        parameters_[parameter.name] = parameter.usual;
        names.push_back(parameter.name);
    }
    for (const std::string& given : std::span(words).subspan(1)) {
        const size_t equals = given.find('=');
        const auto value = parameters_.find(given.substr(0, equals));
        if (equals == std::string::npos || value == parameters_.end()) {
            refuse(fmt::format("expected NAME=VALUE, where the names are {}", fmt::join(names, ", ")));
        }
        value->second = given.substr(equals + 1);
    }
    for (const auto& [name, value] : parameters_) {
        if (value.empty()) refuse(fmt::format("it needs {}=VALUE", name));
    }
}

int64_t Edit::number(const std::string& name) const {
    constexpr int64_t kMost = int64_t{1} << 31;
    const auto value = parseInteger(word(name));
    if (!value || !Range{-kMost, kMost}.contains(*value)) refuse(name + " is not a whole number of a usable size");
    return *value;
}

double Edit::factor(const std::string& name) const {
    const std::string& text = word(name);
    double value = 0;
    const auto [end, error] = std::from_chars(text.data(), text.data() + text.size(), value);
    if (error != std::errc() || end != text.data() + text.size() || !std::isfinite(value))
        refuse(name + " is not a number");
    return value;
}

int64_t Edit::index(const std::string& name, int64_t count) const {
    const int64_t value = number(name);
    if (!Range{-count, count}.contains(value)) refuse(fmt::format("{} is out of range: there are {}", name, count));
    return value < 0 ? value + count : value;
}

Tampering Tampering::of(const StepRecord& step) {
    Tampering tampering{step.fault, {step.edits.begin(), step.edits.end()}};
    for (const EditValues& each : step.editValues) tampering.edits[each.edit] = {step.edits[each.edit], each.values};
    return tampering;
}

void Tampering::noteIn(StepRecord& step) const {
    step.fault = fault;
    for (const Edit& edit : edits) {
        if (edit.kind().takesValues) step.editValues.push_back({std::ssize(step.edits), edit.values()});
        step.edits.push_back(edit.text());
    }
}

void Tampering::dropFinished() {
    std::erase_if(edits, [](const Edit& edit) { return !edit.kind().lasts; });
}

}  // namespace genscope
