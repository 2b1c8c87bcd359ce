#pragma once

#include "core/base/log.h"
#include "core/session/prefix.h"
#include "ui/state/document.h"

namespace genscope::ui {

/// The latest prefix up to the selected step. It reads the trace only when that is another one.
class PrefixOnView {
public:
    /// Null if there is none. It stays the same object for as long as it is the same prefix.
    std::shared_ptr<const Prefix> of(const Moment& moment) {
        const auto step = moment.record ? lastFeedOfEmbeddings(*moment.trace, moment.step(), moment.row) : std::nullopt;
        if (!step) return nullptr;
        const std::tuple key(moment.trace->path(), Place{moment.trace->steps()[*step].branch, *step}, moment.row);
        if (std::exchange(key_, key) == key) return prefix_;
        prefix_.reset();
        try {
            if (auto found = prefixFedAt(*moment.trace, *step, moment.row))
                prefix_ = std::make_shared<const Prefix>(std::move(*found));
        } catch (const InputError& error) {
            log::debug(error.what());  // the verdict names it
        }
        return prefix_;
    }

private:
    std::tuple<Path, Place, int64_t> key_;
    std::shared_ptr<const Prefix> prefix_;
};

}  // namespace genscope::ui
