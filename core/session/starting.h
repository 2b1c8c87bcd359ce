#pragma once

#include "core/target/python_target.h"

namespace genscope {

/// A model to load, and what may load it.
struct ModelSource {
    std::string name;
    LoadOptions load;
    bool standIns = false;
    std::string python;
    bool trustsCode = false;
    std::optional<bool> verifies;  // if it is not said, it does within a budget of time
    HostPointer host = thisMachine();
};

/// With the engine, or with the user's transformers if it is a model that the engine lacks.
std::shared_ptr<Target> startModel(const ModelSource& source, const Progress& progress);

/// What to load in order to go on from a trace. `atHand` is a model that is loaded already, perhaps from elsewhere
/// than the trace says, and may be null.
std::string modelToResume(Host& host, const ModelInfo& traced, const ModelInfo* atHand);
/// The engine with that model, unless `ready` has it. Throws `InputError` if it is not the model that made the trace.
std::shared_ptr<Target> startToResume(const HostPointer& host, const Path& trace, const std::string& model,
                                      const LoadOptions& load, std::shared_ptr<Target> ready, const Progress& progress);

/// A prompt for a model that has been given none.
Segment samplePrompt(const TargetInfo& target);

/// The path of the program that the PATH has under this name, if nothing else has it. Otherwise the name.
std::string programNamed(const std::string& name);
/// A Python script, or a program of this machine such as llama.cpp's.
bool isScript(const Path& path);

}  // namespace genscope
