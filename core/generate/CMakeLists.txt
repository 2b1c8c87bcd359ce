genscope_library(generate
    SOURCES loaded_model.cpp plan.cpp plan_inputs.cpp restart.cpp sampler.cpp segments.cpp sequence.cpp session.cpp
    PUBLIC genscope::families genscope::text)
