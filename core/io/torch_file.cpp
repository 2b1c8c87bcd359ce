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

Ref itemOf(const Pickle& pickle, Ref sequence, size_t index) {
    if (index >= pickle[sequence].items.size()) throw std::runtime_error("a tensor in it is malformed");
    return pickle[sequence].items[index];
}

std::string nameAt(const Pickle& pickle, Ref ref) {
    return pickle[ref].text.substr(0, kMaxKeyLength);
}

/// Gives the way to a storage's bytes, by its key.
using Storages = std::function<std::function<Bytes()>(const std::string&)>;

class Collector {
public:
    Collector(const Path& file, const Pickle& pickle, Storages storages, bool bigEndian)
        : file_(file), pickle_(pickle), storages_(std::move(storages)), bigEndian_(bigEndian) {}

    StoredTensors collect() && {
        visit(pickle_.root, "", 0);
        return std::move(tensors_);
    }

private:
    void visit(Ref ref, const std::string& key, int depth) {
        const Pickle::Node& node = pickle_[ref];
        const std::string& callee = pickle_[node.callee].text;
        if (depth > kMaxDepth) return;
        if (callee.starts_with("torch._utils._rebuild_tensor")) return add(key, node.arguments, callee.ends_with('3'));
        if (callee.starts_with("torch._utils._rebuild_parameter"))
            return visit(item(node.arguments, 0), key, depth + 1);
        if (callee == "torch._tensor._rebuild_from_type_v2") {  // a tensor with attributes, or of a subclass
            const std::string& rebuild = pickle_[item(node.arguments, 0)].text;
            if (rebuild.starts_with("torch._utils._rebuild_tensor_v"))
                add(key, item(node.arguments, 2), rebuild.ends_with('3'));
            return;
        }
        if (!visited_.insert(ref).second) return;
        const auto visitInside = [&](Ref child, const auto& name) {
            const Kind kind = pickle_[child].kind;
            const bool mayHoldTensors = kind == Kind::Sequence || kind == Kind::Dict || kind == Kind::Call;
            if (mayHoldTensors && !visited_.contains(child)) visit(child, keyInside(key, name()), depth + 1);
        };
        for (size_t index = 0; index < node.items.size(); ++index) {
            visitInside(node.items[index], [&] { return std::to_string(index); });
        }
        for (const auto& entry : node.entries) {
            const Pickle::Node& label = pickle_[entry.first];
            visitInside(entry.second, [&] {
                return label.kind == Kind::String ? nameAt(pickle_, entry.first) : std::to_string(label.integer);
            });
        }
        visit(node.state, key, depth + 1);
    }

    /// The arguments are (storage, offset, shape, strides, requires_grad, hooks), in version 3 then the dtype, and
    /// then a dict of the flags that are set, if any is.
    void add(const std::string& key, Ref arguments, bool namesDtype) {
        requireTensorCount(file_, ++count_);
        const Ref storage = item(item(arguments, 0), 0);  // ("storage", type, key, device, count)
        const std::string type = nameAt(pickle_, namesDtype ? item(arguments, 6) : item(storage, 1));
        StoredTensor tensor{.file = file_, .typeName = type, .dtype = dtypeOf(type), .bigEndian = bigEndian_};
        if (tensor.dtype) tensor.typeName = nameOf(*tensor.dtype);
        tensor.offset = pickle_[item(arguments, 1)].integer;
        tensor.shape = integers(item(arguments, 2));
        tensor.strides = integers(item(arguments, 3));
        tensor.bytes = storages_(nameAt(pickle_, item(storage, 2)));
        if (const size_t flags = namesDtype ? 7 : 6; flags < pickle_[arguments].items.size()) {
            for (const auto& flag : pickle_[item(arguments, flags)].entries)
                tensor.isNegated = tensor.isNegated || pickle_[flag.first].text == "neg";
        }
        tensors_[key] = std::move(tensor);
    }

    Ref item(Ref sequence, size_t index) const { return itemOf(pickle_, sequence, index); }

    Shape integers(Ref sequence) const {
        if (pickle_[sequence].items.size() > kMaxAxes) throw std::runtime_error("a tensor in it has too many axes");
        Shape values;
        for (const Ref ref : pickle_[sequence].items) values.push_back(pickle_[ref].integer);
        return values;
    }

    const Path& file_;
    const Pickle& pickle_;
    Storages storages_;
    bool bigEndian_;
    size_t count_ = 0;
    std::set<Ref> visited_;
    StoredTensors tensors_;
};

/// In the old format each storage follows the list of keys, as a count and then that many values.
std::map<std::string, std::string_view> sliceStorages(const Pickle& saved, const Pickle& keys, std::string_view rest) {
    std::map<std::string, std::optional<DType>> types;
    for (const Pickle::Node& node : saved.nodes) {
        // The source of a module's class is a persistent id too.
        if (node.kind != Kind::PersistentId || nameAt(saved, itemOf(saved, node.items[0], 0)) != "storage") continue;
        const auto& parts = saved[node.items[0]].items;
        if (parts.size() > 5 && parts[5] != 0) throw std::runtime_error("it is from before PyTorch 0.4");
        types[nameAt(saved, itemOf(saved, node.items[0], 2))] = dtypeOf(nameAt(saved, parts[1]));
    }
    std::map<std::string, std::string_view> storages;
    for (const Ref ref : keys[keys.root].items) {
        const std::string key = nameAt(keys, ref);
        if (!types[key]) throw std::runtime_error("a storage in it has a type that is not supported");
        const auto size = static_cast<size_t>(sizeOf(*types[key]));
        std::uint64_t count = 0;
        const size_t counted = rest.copy(reinterpret_cast<char*>(&count), sizeof count);
        rest.remove_prefix(counted);
        if (counted < sizeof count || count > rest.size() / size) throw std::runtime_error("the file is cut short");
        storages[key] = rest.substr(0, count * size);
        rest.remove_prefix(count * size);
    }
    return storages;
}

template <typename Read>
StoredTensors blaming(const Path& file, Read read) {
    try {
        return read();
    } catch (const InputError&) {
        throw;
    } catch (const std::runtime_error& error) {
        throw InputError(file, std::string("its pickle cannot be read: ") + error.what());
    }
}

}  // namespace

bool isTorchArchive(const ZipArchive& archive) {
    return findRoot(archive).has_value();
}

StoredTensors readTorchFile(const ZipArchive& archive) {
    return blaming(archive.path(), [&] {
        const std::string root = findRoot(archive).value_or("");
        const Pickle pickle = parsePickle(archive.read(root + std::string(kPickleName)).view);
        const bool bigEndian =
            archive.has(root + "byteorder") && archive.readStart(root + "byteorder", 8).view == "big";
        const auto storage = [&](const std::string& key) {
            return [archive, name = root + "data/" + key] { return archive.read(name); };
        };
        return Collector(archive.path(), pickle, storage, bigEndian).collect();
    });
}

bool looksLikeOldTorchFile(std::string_view bytes) {
    constexpr std::string_view kMagicNumber = "\x8A\x0A\x6C\xFC\x9C\x46\xF9\x20\x6A\xA8\x50\x19";
    return bytes.starts_with('\x80') && bytes.substr(0, 32).find(kMagicNumber) != std::string_view::npos;
}

StoredTensors readOldTorchFile(const MappedFile& file) {
    return blaming(file.path(), [&] {
        std::string_view rest = file.bytes();
        const auto next = [&] {
            Pickle pickle = parsePickle(rest);
            rest.remove_prefix(pickle.length);
            return pickle;
        };
        // The magic number, the format's version and a description of the machine come first.
        for (int skipped = 0; skipped < 3; ++skipped) next();
        const Pickle saved = next();
        const Pickle keys = next();
        auto storages = sliceStorages(saved, keys, rest);
        const auto storage = [&](const std::string& key) {
            return [bytes = Bytes{storages[key], file.owner(), true}] { return bytes; };
        };
        return Collector(file.path(), saved, storage, false).collect();
    });
}

}  // namespace genscope
