#include "core/check/cause_finder.h"

#include <algorithm>
#include <array>
#include <regex>

#include <fmt/format.h>

namespace genscope {
namespace {

/// What a trial that reproduces a step shows.
struct Experiment {
    const char* kind;
    const char* rule;  // whose finding it confirms, if there is one
    const char* change;
    const char* cause;  // for the mismatch itself, if there is none
    const char* fix;
};

constexpr std::array kExperiments{
    Experiment{"plain", "", "With the sequence cut off after this step",
               "The layer is not causal: its output at a position depends on later tokens.",
               "Keep future positions out of its attention mask, its convolution and its norms."},
    Experiment{"as_fed", "input-continuity", "With the cached tokens in place of the prompt",
               "The KV cache holds different text from the prompt.", "Crop the cache to the prefix that they share."},
    Experiment{"positions", "position-continuity", "With position {} in place of {}",
               "The position ids do not start from 0 at the first real token, and this model needs them to.",
               "Derive them from the attention mask: mask.cumsum(-1) - 1."},
    Experiment{"keys", "mask-causality", "With only the keys that the step saw",
               "The queries see different keys than they do without a cache.",
               "Build the step's attention mask as the cache-free pass does."},
    Experiment{"no_state", "state-continuity", "With the recurrent state and its window zeroed before this step",
               "The layer ignores the state that it is given, and starts from zero.",
               "Pass the cached state and convolution window to the scan as its initial values."},
    Experiment{"no_window", "", "With the convolution window zeroed before this step",
               "The layer's convolution ignores the cached inputs, and starts from zeros.",
               "Prepend the cached inputs to this step's inputs, however many tokens it feeds."},
    Experiment{"chunks", "", "With the model's own chunk size in place of twice that size",
               "The result depends on the scan's chunk size, so the state is carried wrongly between chunks.", ""},
};

const Experiment& experimentOf(const Trial& trial) {
    return *std::ranges::find(kExperiments, trial.kind, &Experiment::kind);
}

constexpr const char* kInputDiffers = "The layer's input already differs.";

std::string describeFirstWrong(const Diagnosis& diagnosis, size_t part) {
    const auto nameOf = [&](size_t index) {
        return diagnosis.parts[index] == "<query>" ? "the rotated query" : diagnosis.parts[index];
    };
    return fmt::format("{} matches, and {} is the first part that does not.",
                       part > 1 ? "Everything up to " + nameOf(part - 1) : "The layer's input", nameOf(part));
}

/// A server's layer is other code than the reference's, so the cause need have nothing to do with its cache.
Observation causeInServer(const Diagnosis& diagnosis, size_t part) {
    const std::string& name = diagnosis.parts[part];
    if (name == "<input>") {
        const char* what =
            diagnosis.layer > 0 ? "what the server does between layers" : "how the server embeds and scales a token";
        return {kInputDiffers, "", fmt::format("Check {}.", what)};
    }
    const std::string facts = describeFirstWrong(diagnosis, part);
    if (name == "<query>") {
        return {facts, "The server's rotary embedding probably pairs channels differently or has other frequencies.",
                "Build it from the checkpoint's configuration."};
    }
    if (name.starts_with("the attention"))
        return {facts, "",
                "Check the kernel's keys, and its score scale and soft cap against the checkpoint's config."};
    if (name.starts_with("the activation"))
        return {facts, "The server probably applies a different activation function.",
                "Use the checkpoint's function."};
    return {facts, "", "Check the weights and settings that the server loaded, and then its kernel."};
}

}  // namespace

CauseFinder::CauseFinder(Diagnosis diagnosis, const StepRecord& step, const ModelInfo& model,
                         const Tolerance& tolerance)
    : diagnosis_(std::move(diagnosis)), step_(step), model_(model), tolerance_(tolerance) {}

bool CauseFinder::reproduces(const Trial& trial) const {
    const Probes ours = probesAt(step_, diagnosis_.row, diagnosis_.index);
    Probes theirs = probesIn(trial.layers, trial.projection, trial.norm);
    theirs.logits = logitsOfSameTokens(ours.logits, trial.logits);
    const Distances distances = distancesBetween(ours, theirs);
    // A small fault lies within the tolerance of everything, so a trial must come much nearer than that.
    return !distances.layers.empty() && compare(distances, tolerance_, model_.dtype == "float32" ? 0.1F : 1).agrees();
}

const Trial* CauseFinder::provingTrial() const {
    for (const Experiment& experiment : kExperiments) {
        const auto trial = std::ranges::find(diagnosis_.trials, experiment.kind, &Trial::kind);
        if (trial == diagnosis_.trials.end() || !reproduces(*trial)) continue;
        // If the plain pass agrees, the last position is right, and that tells only of a step without a past.
        return trial->kind != "plain" || past() == 0 ? &*trial : nullptr;
    }
    return nullptr;
}

Distances CauseFinder::distancesOf(size_t part) const {
    const auto probesOf = [&](const std::vector<float>& summaries) {
        const auto line = std::span(summaries).subspan(part * (kProjections + 1), kProjections + 1);
        return Probes{{{diagnosis_.layer, line.first(kProjections), line.back()}}};
    };
    return distancesBetween(probesOf(diagnosis_.ours), probesOf(diagnosis_.theirs));
}

bool CauseFinder::differs(size_t part) const {
    return compare(distancesOf(part), tolerance_, model_.dtype == "float32" ? 0.2F : 1).differs();
}

std::optional<float> CauseFinder::stateDistance() const {
    // A cache may keep its state in half precision, whatever the model's dtype.
    constexpr float kLeast = 0.05F;
    const auto state = static_cast<size_t>(std::ranges::find(diagnosis_.parts, "<state>") - diagnosis_.parts.begin());
    if (state == diagnosis_.parts.size() || differs("<input>")) return std::nullopt;
    const float distance = distancesOf(state).layers.back();
    return distance > std::max(kLeast, 3 * tolerance_.at(diagnosis_.layer)) ? std::optional(distance) : std::nullopt;
}

bool CauseFinder::differs(std::string_view part) const {
    const auto found = std::ranges::find(diagnosis_.parts, part);
    return found != diagnosis_.parts.end() && differs(static_cast<size_t>(found - diagnosis_.parts.begin()));
}

std::optional<size_t> CauseFinder::firstWrongPart() const {
    for (size_t part = 0; part < diagnosis_.parts.size(); ++part) {
        if (differs(part)) return part;
    }
    return std::nullopt;
}

Observation CauseFinder::causeInKeys(bool valuesDiffer) const {
    const auto wrongAmong = [&](const std::vector<float>& distances) {
        Runs positions;
        for (int64_t position = 0; position < std::ssize(distances); ++position) {
            if (distances[position] > 5 * tolerance_.at(diagnosis_.layer)) extend(positions, position);
        }
        return positions;
    };
    const Runs keys = wrongAmong(diagnosis_.keys);
    const Runs values = wrongAmong(diagnosis_.values);
    if (!valuesDiffer) {
        return {fmt::format("The query and values match, but the keys{} do not.",
                            keys.empty() ? "" : " at positions " + formatRuns(keys)),
                "The keys were probably rotated by the wrong positions, or cached before their rotation or norm.",
                "Cache each key as attention uses it, rotated once by its own position."};
    }
    if (!values.empty() && diagnosis_.layer == 0 && past() == 0) {
        return {"", "The embeddings fed at positions " + formatRuns(values) + " are not those of the request's inputs.",
                "Check what changes them between generate and the decoder."};
    }
    if (!values.empty() && past() == 0) {
        return {"The query matches, but attention gets different keys and values with a KV cache, even an empty one.",
                "The layer probably shares another layer's keys and values through the cache.",
                "Pass them on when there is no cache too."};
    }
    if (!values.empty()) {
        return {"The query matches.",
                "The keys and values of positions " + formatRuns(values) + " were already wrong when they were cached.",
                "Check the step that fed those positions."};
    }
    return {fmt::format("The query matches, but the {} do not.", differs("<keys>") ? "keys and values" : "values"),
            "For some heads, the KV cache probably returns something other than what was written to it.",
            "Check how they are stored, reshaped and repeated for grouped-query heads."};
}

Observation CauseFinder::causeOfState() const {
    if (differs("<window>")) {
        return {"The convolution window that the step leaves does not hold the last inputs of the sequence.", "",
                fmt::format("Keep the cached inputs in order{}, and append this step's inputs.",
                            past() > 0 ? " from one step to the next" : ", without the padding")};
    }
    const char* facts = "The convolution window matches, but the recurrent state that the step leaves does not.";
    if (past() == 0) return {facts, "", "Check that padding neither enters the state nor decays it."};
    if (step_.fed > 1)
        return {facts, "", "Check the cached state, and that the scan starts from it as its initial state."};
    return {facts, "The single-token decode update differs from the prefill scan.",
            "Use the same decay, limits and gates in both."};
}

Observation CauseFinder::causeOfRotation(std::string facts) const {
    const auto& layers = model_.layers;
    if (past() > 0 && diagnosis_.layer == 1 && layers.size() > 1 && layers[0].mask == layers[1].mask) {
        return {std::move(facts),
                "Layer 0 rotates correctly, so this layer probably reads a cache length that layer 0 has already "
                "advanced, and rotates by a position that is too high.",
                "Read the length once, before any layer writes to the cache, or keep one for each layer."};
    }
    return {std::move(facts),
            fmt::format("The rotary embedding uses a different position or different frequencies {}.",
                        past() > 0 ? "with a cache" : "in this step"),
            "Rotate the query by its position in the whole sequence."};
}

Observation CauseFinder::causeInPart(size_t part) const {
    if (step_.pool) return causeInServer(diagnosis_, part);
    const std::string& name = diagnosis_.parts[part];
    const std::string here = past() > 0 ? "with a cache." : "in this step.";
    if (name == "<input>") {
        if (diagnosis_.layer > 0) return {kInputDiffers, "", "Check what the model adds between its layers."};
        if (model_.positions == "rotary" || model_.positions == "none")
            return {kInputDiffers, "The token is embedded or scaled differently " + here};
        return {kInputDiffers, "The model probably adds the position embedding of the wrong position " + here,
                "Count positions from the cache length, without the padding."};
    }
    if (name == "<query>")
        return causeOfRotation("The projections match, but the query that reaches attention does not.");
    static const std::regex kRotary(R"(rotary|(\b|_)rope(\b|_))", std::regex::icase);
    if (std::regex_search(name, kRotary)) return causeOfRotation(describeFirstWrong(diagnosis_, part));
    if (name == "<keys>" || name == "<values>") return causeInKeys(differs("<values>"));
    if (differs("<window>") || differs("<state>")) return causeOfState();
    if (part > 0 && diagnosis_.parts[part - 1] == "<values>") {
        const std::string facts = "Attention gets the same query, keys and values, but its output differs " + here;
        if (model_.positions == "rotary" || model_.positions == "learned")
            return {facts, "The attention scores are probably scaled or capped differently.",
                    "Compute them the same way in both passes."};
        return {facts, "The model has no rotary or learned positions, so its position bias is probably misaligned.",
                "Offset the bias by the query's position in the whole sequence."};
    }
    return {describeFirstWrong(diagnosis_, part), "",
            past() > 0 ? "If it uses earlier positions, cache what it needs from step to step, as is done for keys."
            : step_.rows > 1 ? "Check that it does not mix in padding or other rows of the batch."
                             : "Check that it depends only on earlier positions, and not on the length of the step."};
}

std::optional<Observation> CauseFinder::causeIn(int64_t layer) const {
    if (const Trial* trial = provingTrial())
        return Observation{"", experimentOf(*trial).cause, experimentOf(*trial).fix};
    const auto part = layer >= diagnosis_.layer ? firstWrongPart() : std::nullopt;
    if (!part) return std::nullopt;
    Observation found = causeInPart(*part);
    if (layer > diagnosis_.layer)
        found.facts = fmt::format("The difference begins in layer {}.{}{}", diagnosis_.layer,
                                  found.facts.empty() ? "" : " ", found.facts);
    return found;
}

void CauseFinder::prove(std::vector<Finding>& findings) const {
    const Trial* trial = provingTrial();
    if (trial == nullptr) return;
    const Experiment& experiment = experimentOf(*trial);
    const auto cause = std::ranges::find_if(findings, [&](const Finding& finding) {
        return finding.rule == experiment.rule && finding.step <= step_.step && finding.lastStep + 1 >= step_.step;
    });
    Finding& proved = cause == findings.end() ? findings.back() : *cause;
    const std::vector<int64_t> numbers = trial->numbers.size() == 2 ? trial->numbers : std::vector<int64_t>(2);
    proved.proof = fmt::format("{}, the reference reproduces the step's {}.",
                               fmt::format(fmt::runtime(experiment.change), numbers[0], numbers[1]),
                               trial->logits.empty() ? "outputs" : "logits");
    // The rule's own finding knows more of the cause.
    if (cause == findings.end() || findings.back().cause != experiment.cause) return;
    findings.back().cause = fmt::format("The {} finding is enough to explain this difference.", experiment.rule);
    findings.back().fix.clear();
}

}  // namespace genscope
