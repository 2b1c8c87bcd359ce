genscope_library(check SOURCES findings.cpp PUBLIC genscope::trace)
