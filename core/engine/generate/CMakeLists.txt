genscope_library(generate
    SOURCES checkpoints.cpp edits.cpp faults.cpp inspection.cpp loaded_model.cpp loop.cpp plan.cpp plan_inputs.cpp
        reference.cpp requests.cpp restart.cpp sampler.cpp segments.cpp sequence.cpp session.cpp slices.cpp
        weights_digest.cpp
    PUBLIC genscope::families genscope::text genscope::target)
