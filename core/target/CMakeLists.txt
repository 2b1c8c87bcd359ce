file(GLOB sources CONFIGURE_DEPENDS *.cpp)
genscope_library(target SOURCES ${sources} PUBLIC genscope::channel genscope::check genscope::io)
