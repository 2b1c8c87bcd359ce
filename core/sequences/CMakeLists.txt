# What each sequence has been fed, worked out from the steps alone.
file(GLOB sources CONFIGURE_DEPENDS *.cpp)
genscope_library(sequences SOURCES ${sources} PUBLIC genscope::trace)
