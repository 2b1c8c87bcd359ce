#pragma once

#include "ui/state/hosts.h"

class QWidget;

namespace genscope::ui {

/// Offers the hosts that were used before, and those of the user's ssh configuration.
std::optional<ssh::Address> askForAddress(QWidget* parent);

/// Nothing if the user gives up.
std::optional<std::string> askForSsh(const PendingPrompt& pending, QWidget* parent);

/// One thing to open there, or two to compare, of which the one that works is first. Empty if the user gives up.
std::vector<std::string> askForNamesOn(const std::shared_ptr<ssh::RemoteHost>& host, QWidget* parent);

}  // namespace genscope::ui
