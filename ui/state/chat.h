#pragma once

#include "core/target/chat.h"
#include "ui/state/live_session.h"

namespace genscope::ui {

/// Puts the turns that a step is about to feed through the model's template. Only the worker's thread touches it.
class Chat {
public:
    void applyTemplate(Advance& request, const LiveSession& live, const std::string& python, bool trustsCode,
                       const Progress& progress);

private:
    std::optional<ChatTemplate> template_;  // kept, since its Python takes seconds to start
};

}  // namespace genscope::ui
