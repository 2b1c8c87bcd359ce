#include "core/check/cause_finder.h"

#include <algorithm>
#include <array>

#include <fmt/format.h>

namespace genscope {
namespace {

/// What a trial that reproduces a step shows.
struct Experiment {
    const char* kind;
    const char* rule;  // whose finding it confirms, if there is one
    const char* change;
    const char* cause;  // for the mismatch itself, if there is none
};

constexpr std::array kExperiments{
    Experiment{"plain", "", "With the sequence cut off after this step",
               "Its result at a position depends on the tokens that follow, so the layer is not causal. Keep later "
               "positions out of its mask, its convolution and its norms"},
    Experiment{"as_fed", "input-continuity", "With what the cache holds in place of the prompt",
               "Its cache holds another text than the prompt. Crop it to what they share"},
    Experiment{"positions", "position-continuity", "With position {} in place of {}",
               "Its positions do not count from 0 at its first real token, and this model depends on that. Derive "
               "them from the mask: mask.cumsum(-1) - 1"},
    Experiment{"keys", "mask-causality", "With only the keys that the step saw",
               "Its queries see other keys than they do without a cache. Build its mask as the whole pass does"},
    Experiment{"no_state", "state-continuity", "With the recurrent state and its window zeroed before this step",
               "The layer ignores the state that it is handed, and starts from zero. Pass the cached state and window "
               "to the scan as its initial ones"},
    Experiment{"no_window", "", "With zeros in the convolution's window before this step",
               "Its convolution ignores the cached inputs, and starts from zeros. Put them in front of this step's, "
               "however many are fed"},
    Experiment{"chunks", "", "With the model's own chunk size in place of twice that",
               "Its result depends on the size of the scan's chunks, which it must not. The state is carried wrongly "
               "from one chunk to the next"},
};

const Experiment& experimentOf(const Trial& trial) {
    return *std::ranges::find(kExperiments, trial.kind, &Experiment::kind);
}

/// A server's layer is other code than the reference's, so the cause need have nothing to do with its cache.
std::string causeInServer(const Diagnosis& diagnosis, size_t part) {
    const auto nameOf = [&](size_t index) {
        return diagnosis.parts[index] == "<query>" ? "the rotated query" : diagnosis.parts[index];
    };
    const std::string& name = diagnosis.parts[part];
    if (name == "<input>") {
        return diagnosis.layer > 0 ? "Its input already differs, so look at what the server does between its layers"
                                   : "Its input already differs, so look at how the server embeds and scales a token";
    }
    const char* cause =
        name == "<query>"
            ? "The server's rotary encoding probably pairs its channels otherwise, or has other frequencies. "
              "Make it from the checkpoint's configuration"
        : name.starts_with("the attention")
            ? "Its kernel probably scales or caps the scores otherwise, or is handed other keys. Compare its settings "
              "with the checkpoint's configuration"
        : name.starts_with("the activation")
            ? "The server probably applies another function there. Use the one in the checkpoint's configuration"
            : "The server probably loaded its weights or settings wrongly. Compare them with the checkpoint's, and if "
              "they agree, look at its kernel";
    return fmt::format("{}, and {} is the first part that does not. {}",
                       part > 1 ? "All up to " + nameOf(part - 1) + " agrees" : "Its input agrees", nameOf(part),
                       cause);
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

std::string CauseFinder::causeInKeys(bool valuesDiffer) const {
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
        return fmt::format(
            "Its query and values agree, and its keys{} do not. They were probably rotated by other "
            "positions than their own, or cached before their rotation or norm. Cache each key as "
            "attention uses it, turned once by its own position",
            keys.empty() ? "" : " at positions " + formatRuns(keys));
    }
    if (!values.empty() && diagnosis_.layer == 0 && past() == 0) {
        return fmt::format(
            "The embeddings that it was fed at positions {} are not those that the request's own inputs give. Look at "
            "what changes them on the way from generate to the decoder",
            formatRuns(values));
    }
    if (!values.empty() && past() == 0) {
        return "Its query agrees, but attention gets other keys and values where the model has a cache, even an empty "
               "one. The layer probably shares another's through the cache. Hand them on also without one";
    }
    if (!values.empty()) {
        return fmt::format(
            "Its query agrees, but the keys and values of positions {} were already wrong when they were "
            "cached. Look at the step that fed them",
            formatRuns(values));
    }
    return fmt::format(
        "Its query agrees, but its cache probably gives back other {} than were put in, in some of the heads. Look "
        "at how they are stored, reshaped and repeated for grouped heads",
        differs("<keys>") ? "keys and values" : "values");
}

std::string CauseFinder::causeOfState() const {
    if (differs("<window>")) {
        return fmt::format(
            "The convolution's window that it leaves is not the last inputs of the sequence. Keep the "
            "cached inputs in order{}, and append this step's",
            past() > 0 ? ", from one step to the next" : ", without the padding");
    }
    return fmt::format("The convolution's window agrees, but the recurrent state that it leaves does not. {}",
                       past() == 0     ? "Something enters or decays it that should not, probably padding"
                       : step_.fed > 1 ? "The scan probably does not start from the cached state. Pass that as its "
                                         "initial one"
                                       : "The one-token update is not the scan's. Give both the same decay, "
                                         "limits and gates");
}

std::string CauseFinder::causeInPart(size_t part) const {
    if (step_.pool) return causeInServer(diagnosis_, part);
    const std::string& name = diagnosis_.parts[part];
    const char* here = past() > 0 ? "with a cache" : "in this step";
    if (name == "<input>") {
        return diagnosis_.layer > 0 ? "Its input already differs, so look at what the model adds between its layers"
               : model_.positions == "rotary" || model_.positions == "none"
                   ? fmt::format("Its input already differs, so the token is embedded or scaled otherwise {}", here)
                   : fmt::format(
                         "Its input already differs, so the position embedding that is added {} is probably "
                         "another position's. Count it from the cache's length, without the padding",
                         here);
    }
    if (name == "<query>") {
        return fmt::format(
            "Its projections agree, but the query that attention gets does not, so its rotary encoding "
            "uses another position or other frequencies {}. Rotate it by its position in the whole "
            "sequence",
            here);
    }
    if (name == "<keys>" || name == "<values>") return causeInKeys(differs("<values>"));
    if (differs("<window>") || differs("<state>")) return causeOfState();
    if (part > 0 && diagnosis_.parts[part - 1] == "<values>") {
        const bool hasEncoding = model_.positions == "rotary" || model_.positions == "learned";
        return fmt::format("Attention is handed the same query, keys and values, and gives another result {}. {}", here,
                           hasEncoding
                               ? "Its scores are probably scaled or capped otherwise. Compute them alike in both"
                               : "The model has no rotation or table of positions, so its position bias is probably "
                                 "taken at the wrong offset. Take it at the query's place in the whole sequence");
    }
    const std::string agreed =
        part > 1 ? fmt::format("All up to {} agrees", diagnosis_.parts[part - 1]) : "Its input agrees";
    return fmt::format("{}, and {} is the first part that does not. {}", agreed, name,
                       past() > 0 ? "What it takes from earlier positions is probably not cached. Keep that from step "
                                    "to step, as the keys are"
                       : step_.rows > 1 ? "It probably mixes in padding or the batch's other rows. Compute it for each "
                                          "row from its real positions"
                                        : "It probably depends on the length of the step. Compute it for each position "
                                          "from those before it");
}

std::string CauseFinder::causeIn(int64_t layer) const {
    if (const Trial* trial = provingTrial()) return experimentOf(*trial).cause;
    const auto part = layer >= diagnosis_.layer ? firstWrongPart() : std::nullopt;
    if (!part) return "";
    return (layer > diagnosis_.layer ? fmt::format("It begins in layer {}. ", diagnosis_.layer) : "") +
           causeInPart(*part);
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
    proved.proof = fmt::format("{}, the reference gives these very {}.",
                               fmt::format(fmt::runtime(experiment.change), numbers[0], numbers[1]),
                               trial->logits.empty() ? "outputs" : "logits");
    // The rule's own finding knows more of the cause.
    if (cause != findings.end() && findings.back().cause.starts_with(experiment.cause))
        findings.back().cause = fmt::format("What {} found is enough to cause this difference.", experiment.rule);
}

}  // namespace genscope
