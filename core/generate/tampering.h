#pragma once

#include "core/generate/plan.h"
#include "core/model/model.h"

/// Deliberate mistakes. They change a step's plan or its cache; no model, cache or kernel knows that they exist.
namespace genscope {

/// The step that is about to run.
struct Scene {
    StepPlan& plan;
    Cache& cache;
    const Sequence& sequence;
    const Model& model;
    Range stretch;  // of the padded sequence
    bool restarted;
    const IntArray& lastPositions;  // the caller's tensor, as the step before left it

    CacheLayout layout() const { return {cache.kind(), cache.length(), cache.capacity()}; }
};

/// A kind of bug that real generation loops have had.
struct Fault {
    const char* name;
    const char* whatGoesWrong;
    const char* caughtBy;
    const char* dormantWith;
    void (*apply)(Scene&);
};

const std::vector<Fault>& allFaults();
/// Throws `InputError`, with the list, for an unknown name.
const Fault& faultNamed(const std::string& name);

/// A change by hand to one step, written as "hide-key slot=3".
class Edit {
public:
    struct Parameter {
        const char* name;
        const char* help;
        const char* usual;  // empty if it must be given
    };
    struct Kind {
        const char* name;
        const char* help;
        std::vector<Parameter> parameters;
        void (*apply)(const Edit&, Scene&);
    };
    static const std::vector<Kind>& kinds();

    /// Throws `InputError` unless the text names a kind and gives its parameters.
    explicit Edit(std::string text);

    /// Throws `InputError` if the step has no such row, slot or layer.
    void apply(Scene& scene) const { kind_->apply(*this, scene); }

    const std::string& word(const std::string& name) const { return values_.at(name); }
    int64_t number(const std::string& name) const;
    /// One of `count`; a negative value counts from the end.
    int64_t index(const std::string& name, int64_t count) const;
    [[noreturn]] void refuse(const std::string& cause) const { throw InputError(text_, cause); }

private:
    std::string text_;
    const Kind* kind_ = nullptr;
    std::map<std::string, std::string> values_;
};

struct Tampering {
    std::string fault;
    std::vector<std::string> edits;
};

}  // namespace genscope
