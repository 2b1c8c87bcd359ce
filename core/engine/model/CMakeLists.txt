genscope_library(model
    SOURCES modules/attention.cpp modules/mamba.cpp modules/mlp.cpp modules/moe.cpp modules/recurrence.cpp
            modules/routing.cpp decoder.cpp layer.cpp linear.cpp model.cpp pass.cpp placement.cpp sharded.cpp weights.cpp
    PUBLIC genscope::cache genscope::io)
