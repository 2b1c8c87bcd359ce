# What a whole run comes to, for every program that shows a verdict. No Qt.
file(GLOB sources CONFIGURE_DEPENDS *.cpp)
genscope_library(session SOURCES ${sources} PUBLIC genscope::check genscope::io)
