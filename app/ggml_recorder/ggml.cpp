#include "app/ggml_recorder/ggml.h"

#include <bit>
#include <cstring>
#include <stdexcept>

#include <dlfcn.h>

#include "core/base/dtype.h"

namespace genscope::ggml {
namespace {

struct Library : Functions {
    const char* (*describe)(const Tensor*);
    const char* (*nameOfType)(int32_t);
    size_t (*bytesOf)(const Tensor*);
    bool (*isHost)(void* buffer);
    void (*copyOut)(const Tensor*, void* target, size_t offset, size_t length);
} library;

template <typename Function>
void bind(Function& function, const char* name) {
    function = reinterpret_cast<Function>(require(name));
}

[[noreturn]] void refuseBuild(const std::string& why) {
    Dl_info where{.dli_fname = "ggml"};
    dladdr(library.find("ggml_init"), &where);
    throw std::runtime_error(std::string("genscope does not understand this build of ") + where.dli_fname + ": " + why);
}

/// Has ggml make tensors with marks in every field that is read.
bool hasKnownLayout() {
    struct Options {
        size_t bytes;
        void* memory;
        bool allocatesNothing;
    };
    constexpr float kFactor = 2.5F;
    constexpr int32_t kHalf = 1;
    auto* context = call<void*>("ggml_init", Options{1 << 16, nullptr, true});
    auto* whole = call<Tensor*>("ggml_new_tensor_4d", context, kHalf, int64_t{3}, int64_t{5}, int64_t{7}, int64_t{11});
    call<void*>("ggml_set_name", whole, "mark");
    call<void>("ggml_set_input", whole);
    auto* view = call<Tensor*>("ggml_view_1d", context, whole, int64_t{2}, size_t{26});
    const auto* scaled = call<Tensor*>("ggml_scale", context, view, kFactor);
    const bool fits = whole->type == kHalf && whole->sizes == std::array<int64_t, 4>{3, 5, 7, 11} &&
                      whole->strides == std::array<size_t, 4>{2, 6, 30, 210} && whole->isInput() &&
                      whole->label.data() == call<const char*>("ggml_get_name", whole) && view->viewed == whole &&
                      view->viewOffset == 26 && scaled->sources[0] == view && scaled->realParameter(0) == kFactor &&
                      !scaled->isLeaf();
    call<void>("ggml_free", context);
    return fits;
}

template <typename Number>
Number numberAt(const char* bytes) {
    Number number{};
    std::memcpy(&number, bytes, sizeof number);
    return number;
}

}  // namespace

void* require(const char* name) {
    void* found = library.find(name);
    if (found == nullptr) refuseBuild(std::string("it lacks ") + name);
    return found;
}

void connect(Finder find) {
    library.find = find;
    bind(library.nodeCount, "ggml_graph_n_nodes");
    bind(library.nodes, "ggml_graph_nodes");
    bind(library.setCallback, "ggml_backend_sched_set_eval_callback");
    bind(library.synchronize, "ggml_backend_sched_synchronize");
    bind(library.backendOf, "ggml_backend_sched_get_tensor_backend");
    bind(library.nameOfBackend, "ggml_backend_name");
    bind(library.nameOfBuffer, "ggml_backend_buffer_name");
    bind(library.describe, "ggml_op_desc");
    bind(library.nameOfType, "ggml_type_name");
    bind(library.bytesOf, "ggml_nbytes");
    bind(library.isHost, "ggml_backend_buffer_is_host");
    bind(library.copyOut, "ggml_backend_tensor_get");
    if (!hasKnownLayout()) refuseBuild("the fields of its tensors have moved");
}

const Functions& functions() {
    return library;
}

std::string versionOfLibrary() {
    if (library.find("ggml_commit") == nullptr) return "";
    return std::string(call<const char*>("ggml_version")) + " (" + call<const char*>("ggml_commit") + ")";
}

std::string_view Tensor::op() const {
    return library.describe(this);
}

std::string_view Tensor::typeName() const {
    return library.nameOfType(type);
}

int64_t Tensor::bytes() const {
    return static_cast<int64_t>(library.bytesOf(this));
}

float Tensor::realParameter(size_t index) const {
    return std::bit_cast<float>(parameters.at(index));
}

bool Tensor::isOnHost() const {
    return root().buffer != nullptr && library.isHost(root().buffer);
}

bool Tensor::isView() const {
    if (viewed == nullptr) return false;
    const std::string_view kind = op();
    return kind == "VIEW" || kind == "RESHAPE" || kind == "PERMUTE" || kind == "TRANSPOSE";
}

std::string_view Tensor::read(int64_t offset, int64_t length, std::string& scratch) const {
    if (length == 0) return {};
    // ggml would abort the program.
    if (data == nullptr || root().buffer == nullptr || !Range{0, bytes()}.contains(Range{offset, offset + length}))
        throw std::runtime_error("the tensor " + std::string(name()) + " cannot be read");
    if (isOnHost()) return {data + offset, static_cast<size_t>(length)};
    scratch.resize(length);
    library.copyOut(this, scratch.data(), offset, length);
    return scratch;
}

FloatArray Tensor::values() const {
    const std::string_view kind = typeName();
    float (*const valueAt)(const char*) =
        kind == "f32"    ? numberAt<float>
        : kind == "f16"  ? +[](const char* at) { return readFloat(DType::Float16, at); }
        : kind == "bf16" ? +[](const char* at) { return readFloat(DType::BFloat16, at); }
        : kind == "i32"  ? +[](const char* at) { return static_cast<float>(numberAt<int32_t>(at)); }
        : kind == "i64"  ? +[](const char* at) { return static_cast<float>(numberAt<int64_t>(at)); }
                         : nullptr;
    if (valueAt == nullptr || count() == 0) return {};
    std::string scratch;
    const char* start = read(0, bytes(), scratch).data();
    FloatArray array{{sizes.rbegin(), sizes.rend()}};
    array.values.reserve(count());
    for (int64_t row = 0; row < count() / sizes[0]; ++row) {
        const char* line = start + (row % sizes[1] * strides[1]) + (row / sizes[1] % sizes[2] * strides[2]) +
                           (row / sizes[1] / sizes[2] * strides[3]);
        for (int64_t column = 0; column < sizes[0]; ++column)
            array.values.push_back(valueAt(line + (column * strides[0])));
    }
    return array;
}

std::vector<int64_t> Tensor::integers() const {
    const bool isWide = typeName() == "i64";
    if (!isWide && typeName() != "i32") throw std::runtime_error(std::string(name()) + " holds no integers");
    std::string scratch;
    const char* start = read(0, bytes(), scratch).data();
    std::vector<int64_t> numbers(count());
    for (int64_t index = 0; index < count(); ++index)
        numbers[index] = isWide ? numberAt<int64_t>(start + (8 * index)) : numberAt<int32_t>(start + (4 * index));
    return numbers;
}

}  // namespace genscope::ggml
