#include "core/check/rule.h"

namespace genscope::rules {
namespace {

/// The files are compared by core/session, once it is given the checkpoint.
Outcome judgeConversion(const Evidence& seen) {
    return seen.model.isGguf ? unchecked("the GGUF file was not compared with its checkpoint") : Outcome();
}

}  // namespace

Rule conversion() {
    return {.name = "conversion",
            .holdsWhen = "the GGUF file has the weights, settings, tokenizer and chat template of its checkpoint",
            .view = RuleView::Inputs,
            .check = judgeConversion};
}

}  // namespace genscope::rules
