#pragma once

#include "core/target/python_target.h"

namespace genscope::ui {

/// A model to load, and what may load it.
struct ModelOrder {
    std::string name;
    LoadOptions load;
    bool standIns = false;
    std::string python;
    bool trustsCode = false;
};

/// With the engine, or with the user's transformers if it is a model that the engine lacks.
std::shared_ptr<Target> startModel(const ModelOrder& order, const Progress& progress);

bool isScript(const Path& path);

}  // namespace genscope::ui
