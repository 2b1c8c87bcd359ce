#include "core/session/checkpoint_comparison.h"

#include <future>
#include <regex>
#include <set>

#include <fmt/format.h>

#include "core/base/strings.h"
#include "core/compare/prompts.h"
#include "core/io/adapter.h"
#include "core/io/chat_template.h"
#include "core/io/weight_prints.h"
#include "core/session/checkpoint_files.h"
#include "core/session/checkpoint_runs.h"
#include "core/session/starting.h"
#include "core/target/chat.h"
#include "core/target/engine.h"

namespace genscope {
namespace {

constexpr double kNoDrift = 1e-8;

bool namesModelSetting(const Difference& each) {
    static const std::regex kOfOtherUse(R"(token_id$|dtype$|^quantization_config|dropout|pdrop$)");
    return each.kind == "config" && !std::regex_search(each.name, kOfOtherUse);
}

/// The rotary keys are tried together.
std::string trialKeyOf(const Difference& each) {
    const std::string key = topKeyOf(each);
    return key.starts_with("rope") ? "rope" : key;
}

/// Whether it changes generation, though a short run of the two on the same tokens cannot show that.
bool showsOnlyInUse(const Difference& each) {
    static const std::regex kOfLongInputs("sliding_window|chunk_size$|layer_types|rope_(scaling|parameters)");
    static const std::regex kOfSampling(
        "^(eos_token_id|do_sample|temperature|top_[kp]|min_p|num_beams|repetition_penalty|no_repeat_ngram_size|"
        "suppress_tokens|bad_words_ids)$");
    if (each.kind == "config")
        return each.a && std::regex_search(each.name, kOfLongInputs) && *each.a != "null" && *each.a != "false";
    if (each.kind == "tokenizer")
        return each.name == "vocab" || each.name == "merges" || each.name == "eos_token" ||
               (each.name.starts_with("added token") && each.a);
    return each.kind == "template" ? each.a && !each.b
                                   : each.kind == "setting" && std::regex_search(each.name, kOfSampling);
}

class CheckpointComparison {
public:
    CheckpointComparison(const ComparisonRequest& request, const Progress& progress)
        : request_(request), progress_(progress) {
        for (size_t side = 0; side < 2; ++side) {
            folders_.at(side) = host().modelFolder(request.sides.at(side).text);
            settings_.at(side) = host().settingsOf(folders_.at(side), true);
            Checkpoint::readConfig(settings_.at(side));
        }
        files_ = differencesInFiles(settings_[0], settings_[1]);
        if (host().isRemote() && request.onlyFiles)
            throw InputError(host().name(), "its checkpoints' weights can be compared only by loading them there");
    }

    Compared compare() && {
        // A template takes Python seconds to load, which it can do meanwhile.
        if (!request_.onlyFiles && !request_.inputs) turns_[0] = startTurn(0);
        if (turns_[0].valid() && std::ranges::any_of(files_, [](const Difference& each) {
                return each.kind == "template" || each.kind == "tokenizer";
            }))
            turns_[1] = startTurn(1);
        readWeights();
        Explanation& told = result_.explanation;
        try {
            if (!request_.onlyFiles) run();
        } catch (const Untrusted&) {
            throw;
        } catch (const InputError& error) {
            if (request_.inputs && !hasStarted_) throw;
            notes_.push_back(
                fmt::format("Only the files were compared, because the two could not be run. {}", error.what()));
        }
        if (!told.drift)
            told.diff.whyNot = weights_.unread > 0 || weights_.twins.empty()
                                   ? "their weights cannot be read or have nothing in common"
                                   : "";
        std::erase_if(told.differences, [](const Difference& each) { return each.kind != "package"; });
        told.differences.insert(told.differences.end(), files_.begin(), files_.end());
        for (const WeightDifference& each : weights_.differences) told.differences.push_back(differenceOf(each));
        findCause();
        if (host().isRemote() && told.drift && !told.cause && weights_.differences.empty() &&
            !host().haveSameWeights(folders_[0], folders_[1], progress_)) {
            told.diff.whyNot = "the two agree on this input, but their weights' files differ, and only a genscope on " +
                               host().name() + " can compare every value";
        }
        std::ranges::stable_partition(told.differences, [&](const Difference& each) {
            return each.kind != "weight" || (told.cause && each.name.starts_with(told.cause->part + "."));
        });
        told.names = {request_.sides[0].text, request_.sides[1].text};
        told.notes.insert(told.notes.end(), notes_.begin(), notes_.end());
        return std::move(result_);
    }

private:
    Host& host() const { return *request_.host; }

    void say(const std::string& what) const {
        if (request_.say) request_.say(what);
    }

    std::future<std::vector<Segment>> startTurn(size_t side) const {
        if (!hasChatTemplate(settings_.at(side))) return {};
        return std::async(std::launch::async, [this, folder = tokenizerFolderOf(host(), folders_.at(side))] {
            return ChatTemplate(request_.host, request_.python, folder, request_.trustsCode).apply({builtInTurn()});
        });
    }

    void readWeights() {
        // A host's weights are known by the fingerprints that the recorder takes of them there.
        isPacked_.fill(host().isRemote());
        if (host().isRemote()) return;
        say("Comparing the weights");
        std::array<std::optional<StoredWeights>, 2> stored;
        for (size_t side = 0; side < 2; ++side) {
            try {
                prints_.at(side) = stored.at(side).emplace(folders_.at(side)).fingerprints(progress_);
            } catch (const Unsupported&) {
                if (request_.onlyFiles) throw;
            }
            isPacked_.at(side) = !stored.at(side) || stored.at(side)->isPacked();
        }
        double done = 0;
        weights_ = compareWeights(prints_[0], prints_[1], [&](const WeightPrint& a, const WeightPrint& b) {
            report(progress_, ++done, static_cast<double>(prints_[1].size()));
            return stored[0]->errorOf(a.name, *stored[1], b.name);
        });
        for (const auto& each : stored) {
            if (each) each->requireUnchanged();
        }
    }

    std::shared_ptr<Target> start(const Path& folder) const {
        const LoadOptions load{.dtype = "float32"};
        return request_.python.empty() && !host().isRemote()
                   ? startModel({folder, load, false, "", request_.trustsCode, false}, progress_)
                   : startPythonModel(request_.host, request_.python, folder, load, request_.trustsCode, progress_,
                                      false);
    }

    Path traceNamed(const std::string& name) const { return result_.scratch->path() / (name + ".gstrace"); }

    std::vector<Segment> inputsFor(const std::shared_ptr<Target>& target, size_t side) {
        const TargetInfo& info = target->info();
        const Path trace = traceNamed(fmt::format("tokens-{}", side));
        if (request_.inputs) return tokenised(target, request_.inputs(info.model), trace, progress_);
        constexpr int64_t kIds = 24;
        Segment ids;
        for (int64_t index = 0; index < kIds; ++index) ids.ids.push_back((3 + 7 * index) % info.model.vocabulary);
        if (!info.hasTokenizer) return side == 0 ? std::vector{ids} : std::vector<Segment>();
        try {
            return tokenised(target, {builtInText()}, trace, progress_);
        } catch (const InputError&) {
            return side == 0 ? std::vector{ids} : std::vector<Segment>();  // its vocabulary cannot spell that text
        }
    }

    std::vector<Segment> turnOf(size_t side) {
        try {
            return turns_.at(side).valid() ? turns_.at(side).get() : std::vector<Segment>();
        } catch (const InputError& error) {
            notes_.push_back(fmt::format("No chat turn was compared. {}", error.what()));
            return {};
        }
    }

    void run() {
        result_.scratch = std::make_shared<ScratchFolder>();
        say("Running the first: " + request_.sides[0].text);
        std::shared_ptr<Target> target = start(folders_[0]);
        isEngine_ = target->info().python.empty();
        inputs_ = inputsFor(target, 0);
        const std::vector<Segment> turn = turnOf(0);

        for (const Segment& each : turn) inputs_.push_back({.row = 1, .ids = each.ids});
        first_ = runCheckpoint(target, inputs_, traceNamed("first"), nullptr, progress_);
        std::array<TokenRows, 2> prompts{idsOf(inputs_)};
        std::array<TokenPieces, 2> pieces;
        for (const auto& row : prompts[0]) pieces[0].merge(target->pieces(row));
        hasStarted_ = true;
        target.reset();
        say("Running the second: " + request_.sides[1].text);
        target = start(folders_[1]);
        std::vector<Segment> own = inputsFor(target, 1);
        std::ranges::copy(turnOf(1), std::back_inserter(own));
        prompts[1] = idsOf(own);
        for (const auto& row : prompts[1]) pieces[1].merge(target->pieces(row));
        comparePrompts(prompts, pieces);
        const CheckpointRun second = runCheckpoint(target, inputs_, traceNamed("second"), &first_, progress_);
        target.reset();
        result_.traces = {traceNamed("first"), traceNamed("second")};
        const std::array traces{TraceReader(result_.traces[0]), TraceReader(result_.traces[1])};
        for (size_t side = 0; side < 2; ++side) {
            const auto contents =
                isPacked_.at(side) ? traces.at(side).attachments<ModelContents>() : std::vector<ModelContents>();
            if (!contents.empty()) prints_.at(side) = contents[0].weights;
        }
        if (isPacked_[0] || isPacked_[1]) weights_ = compareWeights(prints_[0], prints_[1]);
        result_.explanation = Explainer(traces[0], traces[1], false, progress_, weights_).explanation();
        result_.explanation.drift = driftBetween(first_, second);
    }

    void comparePrompts(const std::array<TokenRows, 2>& prompts, const std::array<TokenPieces, 2>& pieces) {
        const auto piecesOf = [&](size_t side) -> PieceOf {
            return [&own = pieces.at(side)](int64_t id) {
                return own.contains(id) ? std::optional(own.at(id)) : std::nullopt;
            };
        };
        for (size_t row = 0; row < std::min(prompts[0].size(), prompts[1].size()) && !ofPrompt_; ++row) {
            std::span<const int64_t> a = prompts[0][row];
            std::span<const int64_t> b = prompts[1][row];
            if (a.empty() || b.empty() || std::ranges::equal(a, b)) continue;
            const bool isOfTemplate =
                (row > 0 || request_.inputs) && std::ranges::count(files_, "template", &Difference::kind) > 0;
            std::vector<std::string> changes;
            for (Difference& each : files_) {
                if (each.kind != (isOfTemplate ? "template" : "tokenizer") || each.name == "decoder") continue;
                each.isFault = true;
                if (changes.size() < 3) changes.push_back(describeChange(each));
            }
            if (changes.empty()) continue;  // their contexts cut it differently
            ofPrompt_ = causeOf(isOfTemplate ? "template-mismatch" : "tokenizer-mismatch",
                                describePrompts(a, b, piecesOf(0), piecesOf(1)),
                                isOfTemplate ? "The chat templates differ."
                                             : fmt::format("The tokenizers differ: {}.", fmt::join(changes, "; ")));
        }
    }

    /// Runs the first checkpoint with one of the second's settings at a time. Gives the one that does most.
    const Difference* trySettings(bool isOnlySuspect) {
        constexpr size_t kMostTried = 6;
        std::map<std::string, std::optional<Drift>> byKey;
        for (const Difference& each : result_.explanation.differences) {
            if (namesModelSetting(each)) byKey[trialKeyOf(each)];
        }
        for (auto& [key, drift] : byKey) {
            if (byKey.size() == 1 && isOnlySuspect) drift = result_.explanation.drift;
            if (drift || !isEngine_ || byKey.size() > kMostTried || baseModelOf(folders_[0])) continue;
            try {
                say("Trying the second's " + key + " in the first");
                const Path folder = result_.scratch->path() / fmt::format("with-{}", ++trials_);
                linkWithSetting(folders_[0], folders_[1], key, folder);
                const auto target = startEngine(request_.host, folder, {.dtype = "float32"}, false, progress_, false);
                drift =
                    driftBetween(first_, runCheckpoint(target, inputs_, folder / "trial.gstrace", &first_, progress_));
            } catch (const InputError&) {
                continue;  // it does not fit the first's weights, so its effect stays unknown
            }
        }
        const Difference* worst = nullptr;
        double most = kNoDrift;
        for (Difference& each : result_.explanation.differences) {
            const auto drift = namesModelSetting(each) ? byKey[trialKeyOf(each)] : std::nullopt;
            if (!drift) continue;
            each.isFault = !(drift->klDivergence <= kNoDrift);
            each.effect = each.isFault ? fmt::format("alone gives a KL divergence of {:.2g}", drift->klDivergence)
                                       : "has no effect on this input";
            if (!(drift->klDivergence <= most)) std::tie(worst, most) = std::pair(&each, drift->klDivergence);
        }
        return worst;
    }

    void findCause() {
        Explanation& told = result_.explanation;
        const auto faults = std::ranges::count_if(weights_.differences, &WeightDifference::isFault);
        const bool numbersDiffer = told.cause.has_value();
        if (told.cause && told.cause->rule != "weight-mismatch") {
            if (const Difference* worst = trySettings(faults == 0 && weights_.rounding == 0)) {
                told.cause->rule = "config-mismatch";
                told.cause->facts = told.opening;
                told.cause->cause = fmt::format("In config.json, {}.", describeChange(*worst));
            }
        }
        for (Difference& each : told.differences) {
            if (told.drift && !numbersDiffer && namesModelSetting(each)) each.effect = "has no effect on this input";
            each.isFault |= showsOnlyInUse(each) || (!told.drift && namesModelSetting(each) && each.a && each.b);
        }
        if (faults > 0 && (!told.cause || told.cause->cause.empty())) {
            if (told.cause) told.cause->facts = told.opening;
            if (!told.cause)
                told.cause = causeOf("", told.drift ? "The outputs agree on this input, but the weights do not."
                                                    : "The weights differ.");
            blame(*told.cause, weights_.differences[0]);
        }
        if (told.cause && told.cause->rule == "weight-mismatch" && faults > 1)
            told.cause->cause += fmt::format(" In all, {} differ by more than rounding.", countOf(faults, "tensor"));
        if (ofPrompt_ && !told.cause) told.cause = ofPrompt_;
        if (ofPrompt_ && told.cause != ofPrompt_) notes_.push_back(messageOf(*ofPrompt_));
        const auto first = std::ranges::find_if(told.differences, &Difference::isFault);
        if (told.cause || first == told.differences.end()) return;
        told.cause = causeOf(
            (first->kind + "-mismatch").c_str(),
            fmt::format("{} the {} {}.",
                        told.drift ? "The two agree on a short input, but they can generate differently, because"
                                   : "The weights agree, but",
                        first->kind == "setting"    ? "generation setting"
                        : first->kind == "template" ? "tokenizer's"
                                                    : first->kind + "'s",
                        describeChange(*first)));
    }

    const ComparisonRequest& request_;
    const Progress& progress_;
    std::array<Path, 2> folders_;
    std::array<Path, 2> settings_;  // the same, or copies of a host's
    std::vector<Difference> files_;
    std::array<std::vector<WeightPrint>, 2> prints_;
    std::array<bool, 2> isPacked_{};
    WeightComparison weights_;
    std::array<std::future<std::vector<Segment>>, 2> turns_;
    std::vector<Segment> inputs_;
    CheckpointRun first_;
    std::optional<Finding> ofPrompt_;
    std::vector<std::string> notes_;
    Compared result_;
    bool isEngine_ = false;
    bool hasStarted_ = false;
    int trials_ = 0;
};

}  // namespace

Compared compareCheckpoints(const ComparisonRequest& request, const Progress& progress) {
    return CheckpointComparison(request, progress).compare();
}

}  // namespace genscope
