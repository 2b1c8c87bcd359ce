#pragma once

/// What the preloaded library tells the recorder, which it loads only in a process that uses ggml.
namespace genscope::ggml {

using NodeCallback = bool (*)(void* node, bool isAsking, void* data);
using Compute = int (*)(void* scheduler, void* graph);
/// Gives ggml's own function of that name, or null.
using Finder = void* (*)(const char* name);

/// None of these throws, unless ggml does.
struct Hooks {
    void (*openedFile)(const char* path, const void* header);
    void (*holdsWeights)(const void* buffer);
    void (*setWarmUp)(bool isOn);
    void (*setCallback)(void* scheduler, NodeCallback callback, void* data);
    void (*builtGraph)(void* scheduler, void* graph);
    int (*compute)(void* scheduler, void* graph, Compute original);
    void (*loggedError)(const char* text);
    void (*close)();
};

/// The recorder's one export, `genscope_hooks`. Gives null, and says why, if it cannot record this ggml.
using Start = const Hooks* (*)(const char* order, Finder find);

/// Holds the order, which core/target/llama_cpp.cpp and the recorder's adapters/llama_cpp.py write.
inline constexpr const char* kOrderVariable = "GENSCOPE_GGML";

}  // namespace genscope::ggml
