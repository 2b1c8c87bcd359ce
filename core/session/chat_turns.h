#pragma once

#include "core/session/debug_session.h"
#include "core/target/chat.h"

namespace genscope {

/// Puts the turns that a step is about to feed through the model's chat template.
class ChatTurns {
public:
    void applyTemplate(Advance& request, const DebugSession& session, const std::string& python, bool trustsCode,
                       const Progress& progress);

private:
    std::optional<ChatTemplate> template_;  // kept, since its Python takes seconds to start
};

}  // namespace genscope
