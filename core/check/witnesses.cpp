#include "core/check/witnesses.h"

#include <algorithm>

#include <fmt/format.h>

#include "core/base/strings.h"

namespace genscope {
namespace {

/// Null for a witness that only a later release knows.
const Rule* ruleFor(const std::string& witness) {
    const auto found = std::ranges::find_if(
        allRules(), [&](const Rule& rule) { return std::ranges::count(rule.witnesses, witness) > 0; });
    return found == allRules().end() ? nullptr : &*found;
}

}  // namespace

void hearWitnesses(const TraceReader& trace, Verdict& verdict) {
    struct Silence {
        std::string why;
        bool isRequired = false;
    };
    std::map<std::pair<int64_t, std::string>, Silence> unheard;  // by model and witness. The last word counts
    for (const Testimony& told : trace.attachments<Testimony>()) {
        const Rule* rule = ruleFor(told.witness);
        if (rule == nullptr || !trace.steps().numbers().contains(told.step)) continue;
        const int64_t model = trace.steps()[told.step].model;
        Outcome outcome =
            told.problem.empty() ? rule->checkTestimony({told, trace.model(model), trace}) : unchecked(told.problem);
        if (outcome && outcome->isUnchecked) {
            Silence& silence = unheard[{model, told.witness}];
            silence = {outcome->facts, silence.isRequired || told.isRequired};
            continue;
        }
        unheard.erase({model, told.witness});
        addOnce(verdict.heard, told.witness);
        const auto isTold = [&](const Finding& each) {
            return each.rule == rule->name && each.facts == outcome->facts;
        };
        if (!outcome || std::ranges::any_of(verdict.findings, isTold)) continue;
        outcome->row = std::max<int64_t>(told.row, 0);
        verdict.findings.push_back(
            findingOf(rule->name, std::move(*outcome), *trace.recordOrStandIn(told.step), trace.model(model)));
    }
    for (const auto& [key, silence] : unheard) {
        const std::string why = fmt::format("the witness \"{}\" was not heard: {}", key.second, silence.why);
        if (silence.isRequired) markIncomplete(verdict, why);
        // The others only add to what the reference has checked.
        if (key.second == kLibraryModel || key.second == kWeightFiles) {
            verdict.unchecked.try_emplace(ruleFor(key.second)->name, why);
        } else {
            addOnce(verdict.notes, why);
        }
    }
}

std::vector<std::string> rulesWithoutWitness(const Verdict& verdict) {
    std::vector<std::string> names;
    for (const Rule& rule : allRules()) {
        if (!rule.witnesses.empty() &&
            std::ranges::find_first_of(rule.witnesses, verdict.heard) == rule.witnesses.end())
            names.emplace_back(rule.name);
    }
    return names;
}

}  // namespace genscope
