# What a debugging session does, and the verdict of a whole run, for every program that shows one. No Qt.
file(GLOB sources CONFIGURE_DEPENDS *.cpp)
genscope_library(session SOURCES ${sources} PUBLIC genscope::check genscope::io genscope::ssh genscope::target)
