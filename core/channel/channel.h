#pragma once

#include <chrono>

#include <nlohmann/json.hpp>

#include "core/base/json.h"
#include "core/trace/codec.h"

/// The messages between a target and whoever drives it. docs/architecture.md lists them.
namespace genscope {

/// JSON, whose fields hold the numbers of blobs for what need not be text: paths, tokens' bytes and floats.
struct Message {
    Json fields = Json::object();
    std::vector<std::string> blobs;

    Json put(std::string bytes) {
        blobs.push_back(std::move(bytes));
        return blobs.size() - 1;
    }
    const std::string& bytesAt(const Json& number) const { return blobs.at(number.get<size_t>()); }

    /// In the form that it has in a trace.
    template <typename Record>
    Json putRecord(const Record& record) {
        return putEncoded(codec::encode(record));
    }
    Json putEncoded(codec::Encoded encoded) {
        const auto floats = std::as_bytes(std::span(encoded.floats));
        return Json::array(
            {put(std::move(encoded.json)), put({reinterpret_cast<const char*>(floats.data()), floats.size()})});
    }
    template <typename Record>
    Json putRecords(const std::vector<Record>& records) {
        Json list = Json::array();
        for (const Record& record : records) list.push_back(putRecord(record));
        return list;
    }
    template <typename Record>
    Record recordAt(const Json& pair) const {
        return codec::decode<Record>(bytesAt(pair.at(0)), bytesAt(pair.at(1)));
    }
    template <typename Record>
    std::vector<Record> recordsAt(const Json& list) const {
        std::vector<Record> records;
        for (const Json& pair : list) records.push_back(recordAt<Record>(pair));
        return records;
    }
};

/// The descriptor at which a child finds its end.
inline constexpr int kChannelDescriptor = 3;

/// One end of a socket pair, which it owns.
class Channel {
public:
    explicit Channel(int descriptor) : descriptor_(descriptor) {}
    ~Channel() { close(); }
    Channel(const Channel&) = delete;
    Channel& operator=(const Channel&) = delete;

    /// False, and nothing, once the other end is gone or has sent what is no message.
    bool send(const Message& message) const;
    std::optional<Message> receive() const;
    /// Whether `receive` would not wait, within that time.
    bool isReady(int milliseconds) const;
    /// The other end then counts as gone once it has taken or sent no byte for that long.
    void setPatience(std::chrono::seconds patience) const;
    /// Ends a `send` or a `receive` that another thread is waiting in.
    void cut() const;
    void close();

    /// For what comes before the first message.
    bool write(std::string_view bytes) const;
    bool read(void* bytes, size_t count) const;

private:
    int descriptor_;
};

}  // namespace genscope
