genscope_library(channel SOURCES channel.cpp PUBLIC genscope::trace)
