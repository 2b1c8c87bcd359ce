// A program may train, steer, prune, quantise or convert its weights. So one that differs from its file is at fault
// only if something shows that it was never loaded.

#include <algorithm>
#include <cmath>
#include <regex>
#include <set>

#include <fmt/format.h>

#include "core/base/strings.h"
#include "core/check/rule.h"
#include "core/compare/explanation.h"

namespace genscope::rules {
namespace {

using How = WeightDifference::Kind;
using Prints = std::vector<const WeightPrint*>;

constexpr float kUnrelated = 0.8F;  // two tensors that are drawn apart differ by about 1.4

bool isMatrix(const WeightPrint& weight) {
    return weight.shape.size() > 1;
}

bool isConstant(const WeightPrint& weight) {
    return std::abs(weight.mean) >= 0.999F * weight.spread;
}

bool isAdapter(const std::string& name) {
    static const std::regex kOfAdapter("lora|adapter|ia3|prompt", std::regex::icase);
    return std::regex_search(name, kOfAdapter);
}

std::string ownerOf(const std::string& name) {
    return name.substr(0, name.rfind('.'));
}

/// "a.weight", or "a.weight and 4 other weights"
std::string nameSome(const std::string& first, size_t count, const std::string& noun) {
    return first + (count > 1 ? " and " + countOf(static_cast<int64_t>(count) - 1, "other " + noun) : "");
}

std::string nameSome(const Prints& weights, const std::string& noun) {
    return nameSome(weights[0]->name, weights.size(), noun);
}

Outcome truncates(const PartialLoad& load) {
    if (load.truncated.empty()) return {};
    return Observation{
        .facts = fmt::format("load_state_dict truncated the checkpoint's fractions to whole numbers in {}.",
                             nameSome(load.truncated[0], load.truncated.size(), "tensor")),
        .cause = "The model holds an integer type there, and loading casts each tensor to the model's type.",
        .fix = "Create it with a floating-point type.",
        .part = ownerOf(load.truncated[0])};
}

Outcome leavesUnwritten(const PartialLoad& load) {
    if (load.unwritten.empty()) return {};
    const bool isOne = load.unwritten.size() == 1;
    return Observation{
        .facts = fmt::format("The buffer {} {} uninitialised memory.",
                             nameSome(load.unwritten[0], load.unwritten.size(), "buffer"), isOne ? "holds" : "hold"),
        .cause = fmt::format("The model was built on the meta device and then given empty memory, and {} neither "
                             "loaded from the checkpoint nor computed again.",
                             isOne ? "that buffer was" : "those buffers were"),
        .fix = "Compute each buffer that the checkpoint lacks after the model has its memory, unless it is never read.",
        .isWarning = true};
}

/// Whether its values are spread as one of the usual initialisers spreads them, or are what unwritten memory holds.
bool looksInitialised(const WeightPrint& weight, std::optional<double> configured) {
    if (!isMatrix(weight) || weight.sums.values.empty()) return false;
    if (!(weight.spread < 1e6F)) return true;
    const auto count = static_cast<double>(checkedCount(weight.shape).value_or(0));
    const auto outputs = static_cast<double>(weight.shape[0]);
    const double inputs = count / outputs;
    const double slack = std::max(3 / std::sqrt(2 * outputs * std::min<double>(inputs, kWeightLines)), 0.01);
    const std::array usual{1 / std::sqrt(3 * inputs), std::sqrt(2 / (inputs + outputs)), 0.02, 1.0,
                           configured.value_or(1)};
    return std::ranges::any_of(usual, [&](double spread) { return std::abs(weight.spread / spread - 1) < slack; });
}

/// The files of one folder, beside the model.
struct Source {
    std::vector<WeightPrint> weights;
    const WeightFile* first = nullptr;
    WeightComparison compared;
    int64_t matched = 0;  // of the model's matrices

    std::string name() const { return Path(first->path).filename(); }
    const WeightPrint* find(const std::string& name) const {
        const auto found = std::ranges::find(weights, name, &WeightPrint::name);
        return found == weights.end() ? nullptr : &*found;
    }
    const WeightDifference* differenceOf(const WeightPrint& own) const {
        const auto found = std::ranges::find_if(compared.differences, [&](const WeightDifference& each) {
            return each.name == own.name && each.kind != How::Missing;
        });
        return found == compared.differences.end() ? nullptr : &*found;
    }
    /// Whether the weight owes anything to one of its tensors.
    bool gave(const WeightPrint& own) const {
        const WeightDifference* found = differenceOf(own);
        if (found == nullptr) return compared.twins.contains(own.name);
        if (found->kind != How::Changed) return found->kind != How::Extra;
        // A much smaller tensor differs by about 1, and a fingerprint has that only roughly.
        const WeightPrint* stored = find(found->twin);
        return found->error < kUnrelated && (stored == nullptr || 2 * own.spread > stored->spread);
    }
};

class LoadingJudge {
public:
    LoadingJudge(const Heard& heard, ModelContents contents) : heard_(heard), contents_(std::move(contents)) {
        std::map<Path, size_t> byFolder;
        for (const WeightFile& file : heard.told.files) {
            const auto [entry, isNew] = byFolder.try_emplace(Path(file.path).parent_path(), sources_.size());
            Source& source = isNew ? sources_.emplace_back(Source{.first = &file}) : sources_[entry->second];
            source.weights.insert(source.weights.end(), file.weights.begin(), file.weights.end());
        }
        for (Source& source : sources_) {
            source.compared = compareWeights(source.weights, contents_.weights);
            source.matched = std::ranges::count_if(
                contents_.weights, [&](const WeightPrint& own) { return isMatrix(own) && source.gave(own); });
            if (own_ == nullptr ||
                std::pair(source.matched, isNamedByModel(source)) >= std::pair(own_->matched, isNamedByModel(*own_)))
                own_ = &source;
        }
        if (own_ != nullptr && own_->matched == 0 && !(own_->first->wasOpened && isNamedByModel(*own_))) own_ = nullptr;
    }

    Outcome judge() const {
        Outcome gravest = gravestOf(heard_.told.loads, [&](const PartialLoad& load) {
            Outcome outcome =
                graver(graver(leftOut(load), tookNothing(load)), graver(truncates(load), leavesUnwritten(load)));
            if (outcome) outcome->places = load.places;
            return outcome;
        });
        if (own_ == nullptr) return gravest;
        gravest = graver(std::move(gravest), gravestOf(sources_, [&](const Source& each) { return lostNorm(each); }));
        for (const auto judge : {&LoadingJudge::lostScale, &LoadingJudge::initialised, &LoadingJudge::leftOver,
                                 &LoadingJudge::neverCalled}) {
            Outcome outcome = (this->*judge)();
            if (outcome && outcome->places.empty()) outcome->places = own_->first->places;
            gravest = graver(std::move(gravest), std::move(outcome));
        }
        return gravest;
    }

private:
    bool isNamedByModel(const Source& source) const {
        // A folder that has been deleted is left only as the model's name.
        const Path named = heard_.model.path.empty() ? heard_.model.name : heard_.model.path;
        return named.filename() == Path(source.first->path).parent_path().filename();
    }

    bool isFromFile(const WeightPrint& own) const {
        return std::ranges::any_of(sources_, [&](const Source& source) { return source.gave(own); });
    }

    bool looksFresh(const WeightPrint& own) const {
        return looksInitialised(own, numberIn(contents_.config, "initializer_range"));
    }

    Observation about(const WeightPrint& weight, std::string facts, Cause why, bool isWarning) const {
        const auto layer = std::ranges::find_if(
            heard_.model.layers, [&](const LayerInfo& each) { return weight.name.starts_with(each.name + "."); });
        return withCause(std::move(why), {.facts = std::move(facts),
                                          .layer = layer == heard_.model.layers.end()
                                                       ? std::nullopt
                                                       : std::optional(layer - heard_.model.layers.begin()),
                                          .part = ownerOf(weight.name),
                                          .isWarning = isWarning});
    }

    /// The dropped tensor that was meant for this weight: of its shape, and with the most of its name.
    static const WeightPrint* meantFor(const WeightPrint& own, const PartialLoad& load) {
        const auto likeness = [&](const WeightPrint& each) {
            const auto common =
                std::mismatch(own.name.rbegin(), own.name.rend(), each.name.rbegin(), each.name.rend()).first -
                own.name.rbegin();
            return each.shape != own.shape || isConstant(each)
                       ? -1
                       : common + (layerNumberIn(each.name) == layerNumberIn(own.name) ? 1000 : 0);
        };
        const auto best = std::ranges::max_element(load.dropped, {}, likeness);
        return best != load.dropped.end() && likeness(*best) >= 1000 ? &*best : nullptr;
    }

    static std::string describeRenaming(const std::string& own, const std::string& stored) {
        if (stored.ends_with(own))
            return fmt::format("The checkpoint's names have the prefix \"{}\", which the model's lack.",
                               stored.substr(0, stored.size() - own.size()));
        if (own.ends_with(stored))
            return fmt::format("The model's names have the prefix \"{}\", which the checkpoint's lack.",
                               own.substr(0, own.size() - stored.size()));
        return fmt::format("That call was given a tensor of the same shape under the name {}, and dropped it.", stored);
    }

    Outcome leftOut(const PartialLoad& load) const {
        const auto isOutsideAdapter = [&](const WeightPrint& own) {
            return own.isBuffer || isAdapter(own.name) || std::ranges::count(load.skipped, own.name) > 0;
        };
        // An adapter's file is not meant to hold its base.
        if (load.dropped.empty() && load.taken > 0 && std::ranges::all_of(contents_.weights, isOutsideAdapter))
            return {};
        Prints weights;
        const WeightPrint* twin = nullptr;
        for (const WeightPrint& own : contents_.weights) {
            if (std::ranges::count(load.skipped, own.name) == 0 || own.sums.values.empty() || isFromFile(own)) continue;
            const WeightPrint* meant = meantFor(own, load);
            const bool isUsed = layerNumberIn(own.name) || std::ranges::count(own.shape, heard_.model.vocabulary) > 0;
            if (meant == nullptr && (!looksFresh(own) || isAdapter(own.name) || !isUsed)) continue;
            const bool leads = twin == nullptr && meant != nullptr;
            weights.insert(leads ? weights.begin() : weights.end(), &own);
            if (leads) twin = meant;
        }
        if (weights.empty()) return {};
        const bool isOne = weights.size() == 1;
        const std::string facts = fmt::format(
            "{} {} never loaded: load_state_dict found no tensor under {}, so the model runs with {} initial values.",
            nameSome(weights, "weight"), isOne ? "was" : "were", isOne ? "that name" : "those names",
            isOne ? "its" : "their");
        if (twin == nullptr)
            return about(*weights[0], facts,
                         {.fix = "Load with strict=True, unless you have added untrained weights on purpose."}, true);
        return about(
            *weights[0], facts,
            {describeRenaming(weights[0]->name, twin->name), "Make the names match, and load with strict=True."},
            false);
    }

    /// As when a fine-tuned model's names do not match those of its base, which has been loaded already.
    Outcome tookNothing(const PartialLoad& load) const {
        const WeightComparison compared = compareWeights(contents_.weights, load.dropped);
        Prints lost;
        for (const WeightPrint& each : load.dropped) {
            const WeightDifference* found = compared.find(each.name);
            const bool isElsewhere = found == nullptr ? compared.twins.contains(each.name) : !found->isFault();
            if (isMatrix(each) && each.spread > 0 && !isElsewhere && (load.taken == 0 || isAdapter(each.name)))
                lost.push_back(&each);
        }
        if (lost.empty()) return {};
        return Observation{
            .facts = fmt::format("{} never loaded: load_state_dict dropped {}, since no name in the model matches.",
                                 load.taken == 0 ? "The whole checkpoint was" : "A part of the adapter was",
                                 nameSome(lost, "tensor")),
            .fix =
                "Make the names match, and check what load_state_dict returns, unless the tensors are meant for "
                "another model.",
            .isWarning = true};
    }

    Outcome lostScale() const {
        static const std::regex kScale(R"((.*)\.(weight_scale(_inv)?|scales?|scale_inv|SCB)$)");
        Prints raw;
        std::string scale;
        std::set<std::string> owners;  // of which the model has more than a weight and a bias
        for (const WeightPrint& own : contents_.weights) {
            if (!own.name.ends_with(".weight") && !own.name.ends_with(".bias")) owners.insert(ownerOf(own.name));
        }
        for (const WeightPrint& stored : own_->weights) {
            std::smatch parts;
            const WeightPrint* codes =
                std::regex_match(stored.name, parts, kScale) ? own_->find(parts.str(1) + ".weight") : nullptr;
            if (codes == nullptr || !(codes->dtype == "int8" || codes->dtype.starts_with("float8"))) continue;
            const auto isScale = [&](const auto& twin) { return twin.second == stored.name; };
            for (const WeightPrint& own : contents_.weights) {
                const auto twin = own_->compared.twins.find(own.name);
                if (twin == own_->compared.twins.end() || twin->second != codes->name ||
                    owners.contains(ownerOf(own.name)) || std::abs(own.spread / codes->spread - 1) > 0.01F ||
                    std::ranges::any_of(own_->compared.twins, isScale))
                    continue;
                if (raw.empty()) scale = stored.name;
                raw.push_back(&own);
            }
        }
        if (raw.empty()) return {};
        return about(
            *raw[0],
            fmt::format("The model holds the raw eight-bit values of {} as plain numbers.", nameSome(raw, "weight")),
            {fmt::format("The scale that belongs to them, {}, is in {} but was never loaded or applied.", scale,
                         own_->name()),
             "Dequantise them as they are loaded, or give those layers the quantised class."},
            false);
    }

    Outcome initialised() const {
        Prints fresh;
        for (const WeightPrint& own : contents_.weights) {
            const WeightDifference* found =
                own.isBuffer || isAdapter(own.name) || isFromFile(own) ? nullptr : own_->differenceOf(own);
            const WeightPrint* stored = found == nullptr ? nullptr : own_->find(found->twin);
            const bool isHead = heard_.model.head && !layerNumberIn(own.name) && stored == nullptr;
            if (stored == nullptr || isHead || !looksFresh(own)) continue;
            // Under another name, the same values may only have been rearranged.
            if (found->hasSameName || isNamedByModel(*own_) || !(std::abs(own.spread / stored->spread - 1) < 0.2F))
                fresh.push_back(&own);
        }
        if (fresh.empty()) return {};
        const bool isOne = fresh.size() == 1;
        return about(
            *fresh[0],
            fmt::format("{} {} nothing in common with the tensors in {}, and {} as random initial values are.",
                        nameSome(fresh, "weight"), isOne ? "has" : "have", own_->name(),
                        isOne ? "is spread" : "are spread"),
            {isOne ? "It was never loaded, or was initialised again after loading."
                   : "They were never loaded, or were initialised again after loading.",
             "Check the loader's names, and any initialiser that runs after it, unless you want random weights there."},
            true);
    }

    /// A bias or a scale in a layer of which all else was taken as it is, so that nothing can have been folded into it.
    Outcome leftOver() const {
        static const std::regex kUnneeded(R"(inv_freq|masked_bias|rotary|cos|sin_|_scale$|\.scales?$|k_proj\.bias)");
        std::set<std::optional<int64_t>> unclear{std::nullopt};
        std::set<std::string> taken;  // the layers, by the stored names
        const auto layerOf = [](const std::string& name) {
            const auto number = layerNumberIn(name);
            return number ? name.substr(0, name.find(fmt::format(".{}.", *number))) + std::to_string(*number) : "";
        };
        Prints left;
        for (const auto& [own, stored] : own_->compared.twins) taken.insert(layerOf(stored));
        for (const WeightDifference& each : own_->compared.differences) {
            const WeightPrint* stored = each.kind == How::Missing ? own_->find(each.name) : nullptr;
            if (stored != nullptr && !isMatrix(*stored) && !isConstant(*stored) &&
                !std::regex_search(each.name, kUnneeded)) {
                left.push_back(stored);
            } else if (each.isFault() && (stored == nullptr || stored->shape.size() == 2)) {
                unclear.insert(layerNumberIn(each.name));
            }
        }
        std::erase_if(left, [&](const WeightPrint* each) {
            return unclear.contains(layerNumberIn(each->name)) || !taken.contains(layerOf(each->name));
        });
        if (left.empty()) return {};
        return Observation{
            .facts =
                fmt::format("{} has {}, which the model never loads, though it has all the other weights of {}.",
                            own_->name(), nameSome(left, "tensor"), left.size() == 1 ? "that layer" : "their layers"),
            .fix = "Give the model a parameter for each, unless you leave them out on purpose.",
            .isWarning = true};
    }

    /// A norm outside the layers, of a file that gave the model all else as it is, perhaps through a converted copy.
    Outcome lostNorm(const Source& source) const {
        static const std::regex kNorm(R"((norm\w*|\bln_\w+)\.weight$)", std::regex::icase);
        const WeightPrint* norm = nullptr;
        for (const WeightDifference& each : source.compared.differences) {
            const WeightPrint* stored = each.kind == How::Missing ? source.find(each.name) : nullptr;
            if (each.isFault() && (stored == nullptr || isMatrix(*stored))) return {};
            if (stored != nullptr && !layerNumberIn(each.name) && !isConstant(*stored) &&
                stored->shape == Shape{heard_.model.width} && std::regex_search(each.name, kNorm))
                norm = stored;
        }
        if (norm == nullptr || source.matched == 0) return {};
        return Observation{
            .facts = fmt::format("{} has a norm outside its layers, {}, which the model never loads, though it has all "
                                 "the other weights of that file.",
                                 source.name(), ownerOf(norm->name)),
            .fix = "Add the missing norm to the model and to its conversion, unless you leave it out on purpose.",
            .places = source.first->places,
            .isWarning = true};
    }

    Outcome neverCalled() const {
        const Outlines& steps = heard_.trace.steps();
        const int64_t model = steps[heard_.told.step].model;
        std::set<int64_t> called;
        // A draft that exits early may come first.
        constexpr int64_t kStepsRead = 32;
        for (int64_t step = heard_.told.step; step < std::min(std::ssize(steps), heard_.told.step + kStepsRead);
             ++step) {
            if (steps[step].model != model) continue;
            const auto record = heard_.trace.recordOrStandIn(step);
            if (record->failed || record->layers.empty()) return {};
            for (const LayerRecord& layer : record->layers) called.insert(layer.layer);
            if (called.size() == heard_.model.layers.size()) return {};
        }
        for (int64_t layer = 0; layer < std::ssize(heard_.model.layers); ++layer) {
            const LayerInfo& info = heard_.model.layers[layer];
            // One that attends to an image is skipped without one.
            if (called.contains(layer) || info.mask.empty() || contents_.config.contains("cross_attention_layers"))
                continue;
            return Observation{
                .facts = fmt::format("{} is loaded, but is never called: the model runs {} of its {} layers.",
                                     info.name, called.size(), heard_.model.layers.size()),
                .fix = "Check the loop over the layers, unless you skip it on purpose.",
                .layer = layer,
                .isWarning = true};
        }
        return {};
    }

    const Heard& heard_;
    ModelContents contents_;
    std::vector<Source> sources_;
    const Source* own_ = nullptr;  // that the model was loaded from
};

Outcome losesSetting(const Testimony& told, const ModelInfo& model) {
    if (told.lost.empty()) return {};
    const auto& [name, stored, usedName, used] = told.lost[0];
    if (model.isGguf) {
        return Observation{
            .facts = fmt::format("The GGUF file sets {} to {}, but llama.cpp runs with {} of {}.", name, stored,
                                 usedName, used),
            .cause = "The program gives llama.cpp a value of its own, which overrides the file's.",
            .fix =
                "Set rope_freq_base and rope_freq_scale to 0, which takes them from the file, unless you mean to "
                "change them.",
            .isWarning = true};
    }
    return Observation{
        .facts =
            fmt::format("config.json sets {} to {}, but the model runs with {} of {}.", name, stored, usedName, used),
        .cause = "The installed transformers does not take that value from the file, and uses its default.",
        .fix = fmt::format("Write {} into config.json, or use the release that saved it, unless those layers are meant "
                           "to have the default.",
                           usedName),
        .isWarning = true};
}

Outcome judgeWeightLoading(const Heard& heard) {
    if (heard.told.witness == kConfigFile) return losesSetting(heard.told, heard.model);
    std::vector<ModelContents> contents =
        heard.trace.attachments<ModelContents>({heard.told.step, heard.told.step + 1});
    if (contents.empty()) return unchecked("the model's weights could not be read");
    return LoadingJudge(heard, std::move(contents[0])).judge();
}

}  // namespace

Rule weightLoading() {
    return {.name = "weight-loading",
            .holdsWhen = "the model has taken its weights and settings from its files, and has left none of them out",
            .view = RuleView::Placement,
            .witnesses = {kWeightFiles, kConfigFile},
            .checkTestimony = judgeWeightLoading};
}

}  // namespace genscope::rules
