#pragma once

#include <QStringList>

#include "core/charts/moment.h"

/// Where the panels go for each task. It is plain data, and names the panels.
namespace genscope::ui {

enum class Workspace : std::uint8_t { Generate, Script, Inside, Prefix, Compare, Serve };
inline constexpr std::array kWorkspaceNames{"Generate", "Script", "Inside", "Prefix", "Compare", "Serve"};

/// What decides whether a panel has anything to show.
struct Traits {
    bool hasState = false;
    bool hasDevices = false;  // more than one
    bool isProgram = false;   // a recording, or a script that is being debugged
    bool isScript = false;
    bool isServer = false;

    static Traits of(const Moment& moment, bool isScript);
    /// The one that such a run opens in.
    Workspace home() const { return isServer ? Workspace::Serve : isProgram ? Workspace::Script : Workspace::Generate; }
    QString key() const;
    bool operator==(const Traits&) const = default;
};

/// Panels behind one another, or areas that are side by side or stacked. Each level runs the other way.
struct Area {
    int weight = 1;  // beside the others of its level
    QStringList panels;
    std::vector<Area> parts;

    const QString& first() const { return parts.empty() ? panels.front() : parts.front().first(); }
};

/// Its top level is side by side.
Area layoutOf(Workspace workspace, const Traits& traits);
/// The panel beside which one opens that the workspace does not have.
QString hostIn(Workspace workspace);

}  // namespace genscope::ui
