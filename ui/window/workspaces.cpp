#include "ui/window/workspaces.h"

namespace genscope::ui {
namespace {

/// The names are between blanks, the one in front first.
Area tabs(int weight, const QString& names) {
    return {weight, names.split(' ', Qt::SkipEmptyParts)};
}

Area split(int weight, std::vector<Area> parts) {
    std::erase_if(parts, [](const Area& part) { return part.weight == 0; });
    return {weight, {}, std::move(parts)};
}

Area generating(const Traits& traits) {
    const Area side = split(20, {tabs(20, "input"), tabs(44, "model"), tabs(36, "next")});
    if (!traits.hasState && !traits.hasDevices) {
        return split(1, {side, split(80, {tabs(24, "tokens"),
                                          split(50, {tabs(1, "cache placement requests compare"),
                                                     tabs(1, "masks numbers inspector workbench")}),
                                          split(26, {tabs(1, "timeline branches"), tabs(1, "findings")})})});
    }
    return split(
        1,
        {side, split(80, {tabs(14, "tokens"), split(33, {tabs(1, "cache compare"), tabs(1, "masks workbench")}),
                          split(32, {tabs(1, traits.hasState ? "state numbers requests" : "inspector numbers requests"),
                                     tabs(1, traits.hasState ? "placement inspector" : "placement")}),
                          split(21, {tabs(45, "timeline branches"), tabs(55, "findings")})})});
}

Area debuggingScript(const Traits& traits) {
    const QString state = traits.hasState ? "state" : "";
    return split(
        1,
        {split(40, {tabs(48, "source"), tabs(traits.isScript ? 30 : 0, "stack"),
                    tabs(22, traits.isScript ? "output input" : "model stack")}),
         split(60, {tabs(23, "findings"), tabs(14, "tokens"),
                    split(42, {tabs(1, "cache " + state + " placement compare"),
                               tabs(1, "masks inspector numbers requests")}),
                    split(21, {tabs(66, "timeline branches"), tabs(34, traits.isScript ? "next model" : "next")})})});
}

Area serving() {
    return split(1, {split(26, {tabs(62, "requests"), tabs(38, "next model")}),
                     split(74, {split(35, {tabs(1, "blocks"), tabs(1, "lanes")}), tabs(13, "tokens"),
                                split(30, {tabs(1, "cache"), tabs(1, "masks placement inspector")}),
                                split(22, {tabs(42, "timeline"), tabs(58, "findings")})})});
}

}  // namespace

Traits Traits::of(const Moment& moment, bool isScript) {
    if (!moment.trace) return {};
    Traits traits{.isProgram = isScript || !moment.trace->session().command.empty(),
                  .isScript = isScript,
                  .isServer = moment.whole || !moment.occupancy->isEmpty()};
    traits.hasDevices = !moment.otherRanks.empty();
    for (const auto& [id, model] : moment.trace->models()) {
        traits.hasState |= hasLayerTaking(model, kRecurrent);
        traits.hasDevices |= model.devices.size() > 1;
    }
    return traits;
}

QString Traits::key() const {
    QString key;
    for (const bool holds : {hasState, hasDevices, isProgram, isScript, isServer}) key += holds ? '1' : '0';
    return key;
}

Area layoutOf(Workspace workspace, const Traits& traits) {
    switch (workspace) {
        case Workspace::Generate: return generating(traits);
        case Workspace::Script: return debuggingScript(traits);
        case Workspace::Serve: return serving();
        case Workspace::Inside:
            return split(1, {split(31, {tabs(traits.isScript ? 50 : 76, "inside"),
                                        tabs(24, traits.isScript ? "stack watch" : "watch")}),
                             split(69, {tabs(13, "tokens"), tabs(58, "tensor numbers"),
                                        split(29, {tabs(62, "source findings"), tabs(38, "timeline next")})})});
        case Workspace::Prefix:
            return split(
                1, {split(20, {tabs(22, "input"), tabs(36, "next"), tabs(42, "branches findings")}),
                    split(80, {tabs(13, "tokens"), split(50, {tabs(1, "heads"), tabs(1, "numbers workbench timeline")}),
                               split(37, {tabs(45, "effect"), tabs(55, "sweep")})})});
        case Workspace::Compare: break;
    }
    return split(1, {tabs(1, "compare")});
}

QString hostIn(Workspace workspace) {
    return std::array{"cache", "cache", "tensor", "numbers", "compare", "cache"}.at(static_cast<size_t>(workspace));
}

}  // namespace genscope::ui
