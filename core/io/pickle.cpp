#include "core/io/pickle.h"

#include <cstring>
#include <stdexcept>
#include <unordered_map>

#include <fmt/format.h>

#include "core/io/pickle_opcodes.h"

namespace genscope {
namespace {

using Kind = Pickle::Node::Kind;
using Op = PickleOpcode;
using Ref = Pickle::Ref;

constexpr size_t kMaxOperations = 4'000'000;
constexpr size_t kMaxNodes = 1'000'000;
constexpr Ref kNothing = 0;

class Unpickler {
public:
    explicit Unpickler(std::string_view bytes) : rest_(bytes) {
        pickle_.nodes.emplace_back();
        pickle_.length = bytes.size();
    }

    Pickle run() && {
        size_t operations = 0;
        for (Op op = nextOp(); op != Op::Stop; op = nextOp()) {
            if (++operations > kMaxOperations) throw std::runtime_error("it has over four million operations");
            if (!pushValue(op) && !buildContainer(op) && !noteCall(op) && !keepBooks(op)) {
                throw std::runtime_error(fmt::format("opcode 0x{:02x} is not supported", static_cast<unsigned>(op)));
            }
        }
        pickle_.root = pop();
        pickle_.length -= rest_.size();
        return std::move(pickle_);
    }

private:
    Op nextOp() { return static_cast<Op>(number(1)); }

    bool pushValue(Op op) {
        switch (op) {
            case Op::None:
            case Op::NewTrue:
            case Op::NewFalse: stack_.push_back(kNothing); break;
            case Op::BinFloat: skipValue(8); break;
            case Op::ShortBinBytes: skipValue(number(1)); break;
            case Op::BinBytes: skipValue(number(4)); break;
            case Op::BinBytes8:
            case Op::ByteArray8: skipValue(number(8)); break;
            case Op::BinInt1: pushInteger(number(1)); break;
            case Op::BinInt2: pushInteger(number(2)); break;
            case Op::BinInt: pushSigned(4); break;
            case Op::Long1: pushSigned(number(1)); break;
            case Op::ShortBinString:
            case Op::ShortBinUnicode: pushString(number(1)); break;
            case Op::BinString:
            case Op::BinUnicode: pushString(number(4)); break;
            case Op::BinUnicode8: pushString(number(8)); break;
            default: return false;
        }
        return true;
    }

    bool buildContainer(Op op) {
        switch (op) {
            case Op::EmptyTuple:
            case Op::EmptyList:
            case Op::EmptySet: push({.kind = Kind::Sequence}); break;
            case Op::EmptyDict: push({.kind = Kind::Dict}); break;
            case Op::Tuple:
            case Op::FrozenSet: push({.kind = Kind::Sequence, .items = popToMark()}); break;
            case Op::Tuple1: push({.kind = Kind::Sequence, .items = popLast(1)}); break;
            case Op::Tuple2: push({.kind = Kind::Sequence, .items = popLast(2)}); break;
            case Op::Tuple3: push({.kind = Kind::Sequence, .items = popLast(3)}); break;
            case Op::Append: append(popLast(1)); break;
            case Op::Appends:
            case Op::AddItems: append(popToMark()); break;
            case Op::SetItem: setItems(popLast(2)); break;
            case Op::SetItems: setItems(popToMark()); break;
            default: return false;
        }
        return true;
    }

    bool noteCall(Op op) {
        switch (op) {
            case Op::Global: {
                const std::string module = line();
                pushGlobal(module, line());
                break;
            }
            case Op::StackGlobal: {
                const auto names = popLast(2);
                pushGlobal(pickle_[names[0]].text, pickle_[names[1]].text);
                break;
            }
            case Op::Reduce:
            case Op::NewObj:
            case Op::NewObjEx: {
                const auto parts = popLast(op == Op::NewObjEx ? 3 : 2);
                push({.kind = Kind::Call, .callee = parts[0], .arguments = parts[1]});
                break;
            }
            case Op::Build: {
                const Ref state = pop();
                changeTop().state = state;
                break;
            }
            case Op::BinPersId: push({.kind = Kind::PersistentId, .items = popLast(1)}); break;
            default: return false;
        }
        return true;
    }

    bool keepBooks(Op op) {
        switch (op) {
            case Op::Proto: take(1); break;
            case Op::Frame: take(8); break;
            case Op::Mark: marks_.push_back(stack_.size()); break;
            case Op::Pop: pop(); break;
            case Op::PopMark: popToMark(); break;
            case Op::Dup: stack_.push_back(top()); break;
            case Op::BinPut: remember(number(1)); break;
            case Op::LongBinPut: remember(number(4)); break;
            case Op::Memoize: remember(memo_.size()); break;
            case Op::BinGet: recall(number(1)); break;
            case Op::LongBinGet: recall(number(4)); break;
            default: return false;
        }
        return true;
    }

    static void require(bool holds) {
        if (!holds) throw std::runtime_error("it is malformed or cut short");
    }

    std::string_view take(size_t count) {
        require(count <= rest_.size());
        const std::string_view taken = rest_.substr(0, count);
        rest_.remove_prefix(count);
        return taken;
    }

    std::uint64_t number(size_t bytes) {
        std::uint64_t value = 0;
        std::memcpy(&value, take(bytes).data(), bytes);
        return value;
    }

    std::string line() {
        std::string text(take(rest_.find('\n')));
        take(1);
        return text;
    }

    void push(Pickle::Node node) {
        if (pickle_.nodes.size() > kMaxNodes) throw std::runtime_error("it holds over a million objects");
        stack_.push_back(pickle_.nodes.size());
        pickle_.nodes.push_back(std::move(node));
    }

    void skipValue(size_t bytes) {
        take(bytes);
        stack_.push_back(kNothing);
    }

    void pushInteger(std::uint64_t bits) { push({.kind = Kind::Integer, .integer = static_cast<int64_t>(bits)}); }
    void pushString(size_t bytes) { push({.kind = Kind::String, .text = std::string(take(bytes))}); }

    void pushSigned(size_t bytes) {
        if (bytes > 8) return skipValue(bytes);
        const std::uint64_t sign = bytes == 0 ? 0 : std::uint64_t{1} << (8 * bytes - 1);
        pushInteger((number(bytes) ^ sign) - sign);
    }

    void pushGlobal(const std::string& module, const std::string& name) {
        constexpr size_t kMaxName = 128;  // a long memoised string could otherwise be copied without limit
        push({.kind = Kind::Global, .text = module.substr(0, kMaxName) + "." + name.substr(0, kMaxName)});
    }

    Ref top() const {
        require(!stack_.empty());
        return stack_.back();
    }

    Pickle::Node& changeTop() {
        require(top() != kNothing);
        return pickle_.nodes[top()];
    }

    Ref pop() { return popLast(1)[0]; }

    std::vector<Ref> popLast(size_t count) {
        require(count <= stack_.size());
        std::vector<Ref> last(stack_.end() - static_cast<std::ptrdiff_t>(count), stack_.end());
        stack_.resize(stack_.size() - count);
        return last;
    }

    std::vector<Ref> popToMark() {
        require(!marks_.empty() && marks_.back() <= stack_.size());
        const size_t count = stack_.size() - marks_.back();
        marks_.pop_back();
        return popLast(count);
    }

    void append(const std::vector<Ref>& items) {
        auto& target = changeTop().items;
        target.insert(target.end(), items.begin(), items.end());
    }

    void setItems(const std::vector<Ref>& pairs) {
        require(pairs.size() % 2 == 0);
        for (size_t at = 0; at < pairs.size(); at += 2) changeTop().entries.emplace_back(pairs[at], pairs[at + 1]);
    }

    void remember(std::uint64_t key) { memo_[key] = top(); }

    void recall(std::uint64_t key) {
        require(memo_.contains(key));
        stack_.push_back(memo_[key]);
    }

    std::string_view rest_;
    Pickle pickle_;
    std::vector<Ref> stack_;
    std::vector<size_t> marks_;
    std::unordered_map<std::uint64_t, Ref> memo_;
};

}  // namespace

Pickle parsePickle(std::string_view bytes) {
    return Unpickler(bytes).run();
}

}  // namespace genscope
