#include "core/io/torch_file.h"

#include <set>

#include "core/io/pickle.h"

namespace genscope {
namespace {

using Kind = Pickle::Node::Kind;
using Ref = Pickle::Ref;

constexpr std::string_view kPickleName = "data.pkl";
constexpr int kMaxDepth = 32;
constexpr size_t kMaxKeyLength = 256;
constexpr size_t kMaxTensors = 100'000;
constexpr size_t kMaxAxes = 16;

/// Every entry lies in one folder, which is named after the file as it was saved.
std::optional<std::string> findRoot(const ZipArchive& archive) {
    for (const std::string& name : archive.names()) {
        const size_t root = name.find('/') + 1;
        if (name.substr(root) == kPickleName) return name.substr(0, root);
    }
    return std::nullopt;
}

std::optional<DType> dtypeOf(const std::string& global) {
    static const std::map<std::string, DType> kStorages{
        {"torch.DoubleStorage", DType::Float64}, {"torch.FloatStorage", DType::Float32},
        {"torch.HalfStorage", DType::Float16},   {"torch.BFloat16Storage", DType::BFloat16},
        {"torch.LongStorage", DType::Int64},     {"torch.IntStorage", DType::Int32},
        {"torch.ShortStorage", DType::Int16},    {"torch.CharStorage", DType::Int8},
        {"torch.ByteStorage", DType::UInt8},     {"torch.BoolStorage", DType::Bool},
    };
    return kStorages.contains(global) ? kStorages.at(global) : dtypeNamed(global.substr(global.find('.') + 1));
}

class Collector {
public:
    Collector(const ZipArchive& archive, std::string root)
        : archive_(archive),
          root_(std::move(root)),
          pickle_(parsePickle(archive.read(root_ + std::string(kPickleName)).view)) {
        bigEndian_ = archive.has(root_ + "byteorder") && archive.read(root_ + "byteorder").view == "big";
    }

    StoredTensors collect() && {
        visit(pickle_.root, "", 0);
        return std::move(tensors_);
    }

private:
    void visit(Ref ref, const std::string& key, int depth) {
        const Pickle::Node& node = pickle_[ref];
        const std::string& callee = pickle_[node.callee].text;
        if (depth > kMaxDepth) return;
        if (callee == "torch._utils._rebuild_tensor_v2" || callee == "torch._utils._rebuild_tensor_v3") {
            return add(key, node.arguments, callee.ends_with('3'));
        }
        if (callee.starts_with("torch._utils._rebuild_parameter"))
            return visit(item(node.arguments, 0), key, depth + 1);
        if (callee == "torch._tensor._rebuild_from_type_v2") {  // a tensor with attributes, or of a subclass
            const std::string& rebuild = pickle_[item(node.arguments, 0)].text;
            if (rebuild.starts_with("torch._utils._rebuild_tensor_v"))
                add(key, item(node.arguments, 2), rebuild.ends_with('3'));
            return;
        }
        if (!visited_.insert(ref).second) return;
        const auto inside = [&](const std::string& name) {
            return (key.empty() ? "" : key + ".") + name.substr(0, kMaxKeyLength);
        };
        for (size_t index = 0; index < node.items.size(); ++index) {
            visit(node.items[index], inside(std::to_string(index)), depth + 1);
        }
        for (const auto& [name, value] : node.entries) {
            const Pickle::Node& label = pickle_[name];
            visit(value, label.kind == Kind::String ? inside(label.text) : inside(std::to_string(label.integer)),
                  depth + 1);
        }
        visit(node.state, key, depth + 1);
    }

    /// The arguments are (storage, offset, shape, strides, requires_grad, hooks), and in version 3 then the dtype.
    void add(const std::string& key, Ref arguments, bool namesDtype) {
        if (tensors_.size() == kMaxTensors) throw std::runtime_error("it holds over 100,000 tensors");
        const Ref storage = item(item(arguments, 0), 0);  // ("storage", type, key, device, count)
        const std::string& type = pickle_[namesDtype ? item(arguments, 6) : item(storage, 1)].text;
        const auto dtype = dtypeOf(type.substr(0, kMaxKeyLength));
        tensors_[key] = {
            .file = archive_.path(),
            .typeName = dtype ? nameOf(*dtype) : type.substr(0, kMaxKeyLength),
            .dtype = dtype,
            .shape = integers(item(arguments, 2)),
            .strides = integers(item(arguments, 3)),
            .offset = pickle_[item(arguments, 1)].integer,
            .bigEndian = bigEndian_,
            .bytes = [archive = archive_,
                      name = root_ + "data/" +
                             pickle_[item(storage, 2)].text.substr(0, kMaxKeyLength)] { return archive.read(name); },
        };
    }

    Ref item(Ref sequence, size_t index) const {
        if (index >= pickle_[sequence].items.size()) throw std::runtime_error("a tensor in it is malformed");
        return pickle_[sequence].items[index];
    }

    Shape integers(Ref sequence) const {
        if (pickle_[sequence].items.size() > kMaxAxes) throw std::runtime_error("a tensor in it has too many axes");
        Shape values;
        for (const Ref ref : pickle_[sequence].items) values.push_back(pickle_[ref].integer);
        return values;
    }

    const ZipArchive& archive_;
    std::string root_;
    Pickle pickle_;
    bool bigEndian_ = false;
    std::set<Ref> visited_;
    StoredTensors tensors_;
};

}  // namespace

bool isTorchArchive(const ZipArchive& archive) {
    return findRoot(archive).has_value();
}

StoredTensors readTorchFile(const ZipArchive& archive) {
    try {
        return Collector(archive, findRoot(archive).value_or("")).collect();
    } catch (const InputError&) {
        throw;
    } catch (const std::runtime_error& error) {
        throw InputError(archive.path(), std::string("its pickle cannot be read: ") + error.what());
    }
}

}  // namespace genscope
