file(GLOB sources CONFIGURE_DEPENDS *.cpp)
genscope_library(report SOURCES ${sources} PUBLIC genscope::charts genscope::session PRIVATE deps::zip)
