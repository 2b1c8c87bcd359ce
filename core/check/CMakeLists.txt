file(GLOB sources CONFIGURE_DEPENDS *.cpp rules/*.cpp)
genscope_library(check SOURCES ${sources} PUBLIC genscope::trace)
