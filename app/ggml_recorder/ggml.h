#pragma once

#include <array>
#include <span>
#include <string>

#include "app/ggml_recorder/hooks.h"
#include "core/base/shape.h"

/// As much of ggml as the recorder reads. Its headers change too often to be compiled in.
namespace genscope::ggml {

/// The start of `ggml_tensor`, which `connect` confirms.
struct Tensor {
    static constexpr int32_t kInput = 1;
    static constexpr int32_t kComputed = 16;  // only builds that can skip a node set it

    int32_t type;
    void* buffer;
    std::array<int64_t, 4> sizes;  // the innermost first
    std::array<size_t, 4> strides;
    int32_t operation;
    std::array<int32_t, 16> parameters;
    int32_t flags;
    std::array<Tensor*, 10> sources;
    Tensor* viewed;
    size_t viewOffset;
    char* data;
    std::array<char, 64> label;

    std::string_view name() const { return label.data(); }
    /// "MUL_MAT", or "NONE" for a weight, a cache or an input.
    std::string_view op() const;
    /// "q4_0"
    std::string_view typeName() const;
    int64_t count() const { return sizes[0] * sizes[1] * sizes[2] * sizes[3]; }
    int64_t bytes() const;
    double bitsPerValue() const { return 8.0 * static_cast<double>(bytes()) / static_cast<double>(count()); }
    float realParameter(size_t index) const;
    bool isLeaf() const { return operation == 0; }
    bool isInput() const { return isLeaf() && (flags & kInput) != 0; }
    bool isOnHost() const;
    /// It computes nothing.
    bool isView() const;
    const Tensor& root() const { return viewed != nullptr ? *viewed : *this; }

    /// Valid until `scratch` or the tensor changes. Throws unless the tensor has those bytes.
    std::string_view read(int64_t offset, int64_t length, std::string& scratch) const;
    /// Nothing for a quantised type. Its shape has the outermost axis first.
    FloatArray values() const;
    std::vector<int64_t> integers() const;
};

struct Functions {
    int (*nodeCount)(void* graph);
    Tensor** (*nodes)(void* graph);
    void (*setCallback)(void* scheduler, NodeCallback callback, void* data);
    void (*synchronize)(void* scheduler);
    void* (*backendOf)(void* scheduler, const Tensor* node);
    const char* (*nameOfBackend)(void* backend);
    const char* (*nameOfBuffer)(void* buffer);
    Finder find;
};

/// Throws `std::runtime_error`, with the library's path, unless this build has all that the recorder needs.
void connect(Finder find);
const Functions& functions();
/// Empty for a build that does not say.
std::string versionOfLibrary();

/// Calls one of ggml's functions that is needed only now and then. Throws if there is none of that name.
void* require(const char* name);
template <typename Result, typename... Arguments>
Result call(const char* name, Arguments... arguments) {
    return reinterpret_cast<Result (*)(Arguments...)>(require(name))(arguments...);
}

}  // namespace genscope::ggml
