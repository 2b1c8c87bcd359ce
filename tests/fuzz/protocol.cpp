#include <array>

#include <sys/socket.h>
#include <unistd.h>

#include "core/channel/channel.h"
#include "core/target/target.h"

using namespace genscope;

namespace {

/// A message that lacks a record, or holds a bad one, is rightly refused.
template <typename... Records>
void readEachKind(const Message& message, const Json& pair) {
    const auto read = [&]<typename Record>(Record*) {
        try {
            Message().putRecord(message.recordAt<Record>(pair));
        } catch (const std::bad_alloc&) {
            throw;
        } catch (const std::exception&) {
            return;
        }
    };
    (read(static_cast<Records*>(nullptr)), ...);
}

}  // namespace

/// The bytes are all that the other end sends. Taking the messages apart must not throw at all.
extern "C" int LLVMFuzzerTestOneInput(const std::uint8_t* data, size_t size) {
    std::array<int, 2> ends{};
    if (socketpair(AF_UNIX, SOCK_STREAM, 0, ends.data()) != 0) std::abort();
    const Channel channel(ends[0]);
    send(ends[1], data, size, MSG_DONTWAIT);
    close(ends[1]);
    while (const auto message = channel.receive()) {
        for (const Json& field : message->fields) {
            if (!field.is_array() || field.empty()) continue;
            readEachKind<ModelInfo, LoadOptions, RunOptions, Segment, PinnedTensor, StepItems, TensorFigures,
                         FloatArray, TopK>(*message, field[0].is_array() ? field[0] : field);
        }
    }
    return 0;
}
