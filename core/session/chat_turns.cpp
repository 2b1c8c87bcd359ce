#include "core/session/chat_turns.h"

#include "core/io/adapter.h"
#include "core/io/chat_template.h"

namespace genscope {

void ChatTurns::applyTemplate(Advance& request, const DebugSession& session, const std::string& python, bool trustsCode,
                              const Progress& progress) {
    if (!needsTemplate(request.inputs)) return;
    const TraceReader trace(session.path(), request.from.branch);
    const TargetInfo& target = session.target()->info();
    const ModelInfo& model = target.isProgram ? trace.model() : target.model;
    if (model.path.empty() || !hasChatTemplate(model.path))
        throw InputError(model.name, "it has no chat template, so it takes plain text and not chat messages");
    const std::string given = target.python.empty() ? python : target.python.string();
    const Path folder = folderWith(model.path, "tokenizer_config.json");
    if (!template_ || !template_->isFor(given, folder)) template_.emplace(given, folder, trustsCode);
    request.inputs = template_->apply(std::move(request.inputs), historyOf(trace, request.from.step), progress);
}

}  // namespace genscope
