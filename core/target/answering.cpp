#include "core/target/answering.h"

#include "core/target/child.h"

namespace genscope {
namespace {

Message answerTo(const Message& question, const std::function<void(const Exchange&)>& handle, const Channel& channel) {
    using Clock = std::chrono::steady_clock;
    constexpr std::chrono::milliseconds kBetweenReports{20};
    const Progress progress = [&, last = Clock::now()](double share) mutable {
        if (Clock::now() - last < kBetweenReports) return;
        last = Clock::now();
        // All that can come now is a cancellation, or the channel's end.
        if (channel.isReady(0)) throw Cancelled();
        channel.send({{{"is", "progress"}, {"share", share}}});
    };
    try {
        Message answer{{{"is", "answer"}}};
        handle({question, answer, progress});
        return answer;
    } catch (const Cancelled&) {
        return {{{"is", "cancelled"}}};
    } catch (const std::bad_alloc&) {
        return {{{"is", "no_memory"}}};
    } catch (const InputError& error) {
        const char* kind = dynamic_cast<const Unsupported*>(&error) != nullptr ? "unsupported"
                           : dynamic_cast<const Untrusted*>(&error) != nullptr ? "untrusted"
                                                                               : "refusal";
        return {{{"is", kind}, {"subject", error.subject()}, {"cause", error.cause()}}};
    } catch (const std::exception& error) {
        return {{{"is", "error"}, {"text", error.what()}}};
    }
}

}  // namespace

void answerAll(const Channel& channel, const std::function<void(const Exchange&)>& handle) {
    while (const auto question = channel.receive()) {
        if (question->fields.at("do") != "cancel") channel.send(answerTo(*question, handle, channel));
    }
}

}  // namespace genscope
