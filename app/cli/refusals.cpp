#include "app/cli/refusals.h"

#include <map>

#include <fmt/format.h>

#include "core/io/options.h"
#include "core/io/outputs.h"
#include "core/target/child.h"

namespace genscope::cli {

std::string describeRefusal(const std::exception& error) {
    static const std::map<std::string, const char*> flags{{option::kMaxNewTokens, "--max-new-tokens"},
                                                          {option::kPrefillChunk, "--prefill-chunk"},
                                                          {option::kMaxCacheLength, "--max-cache-len"},
                                                          {option::kTemperature, "--temperature"},
                                                          {option::kTopK, "--top-k"},
                                                          {option::kTopP, "--top-p"},
                                                          {option::kRepetitionPenalty, "--repetition-penalty"},
                                                          {option::kShards, "--tp"},
                                                          {option::kDevices, "--devices"},
                                                          {option::kPlan, "--tp-plan"}};
    if (dynamic_cast<const Unsupported*>(&error) != nullptr)
        return fmt::format("{}. To run the model with transformers instead, use run --python PYTHON", error.what());
    if (dynamic_cast<const Untrusted*>(&error) != nullptr)
        return fmt::format("{}. If you trust that code, add --trust-remote-code", error.what());
    if (dynamic_cast<const NotOurs*>(&error) != nullptr) return fmt::format("{}, or add --force", error.what());
    const auto* refusal = dynamic_cast<const InputError*>(&error);
    if (refusal == nullptr) return error.what();
    if (refusal->cause().ends_with("whose loop genscope cannot run"))
        return fmt::format("{}. To compare it with the model, use check --model", error.what());
    if (!flags.contains(refusal->subject())) return error.what();
    return fmt::format("{}: {}", flags.at(refusal->subject()), refusal->cause());
}

}  // namespace genscope::cli
