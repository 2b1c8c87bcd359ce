#include "core/session/chat_turns.h"

#include "core/io/chat_template.h"

namespace genscope {

void ChatTurns::applyTemplate(Advance& request, const DebugSession& session, const std::string& python, bool trustsCode,
                              const Progress& progress) {
    if (!needsTemplate(request.inputs)) return;
    const TraceReader trace(session.path(), request.from.branch);
    const TargetInfo& target = session.target()->info();
    const ModelInfo& model = target.isProgram ? trace.model() : target.model;
    if (model.path.empty() || !hasChatTemplate(target.host->settingsOf(model.path)))
        throw InputError(model.name, "it has no chat template, so it takes plain text and not chat messages");
    const std::string given = target.python.empty() ? python : target.python.string();
    const Path folder = tokenizerFolderOf(*target.host, model.path);
    if (!template_ || !template_->isFor(target.host, given, folder))
        template_.emplace(target.host, given, folder, trustsCode);
    request.inputs = template_->apply(std::move(request.inputs), historyOf(trace, request.from.step), progress);
}

}  // namespace genscope
