file(GLOB sources CONFIGURE_DEPENDS *.cpp)
genscope_library(generate SOURCES ${sources} PUBLIC genscope::families genscope::text genscope::target)
