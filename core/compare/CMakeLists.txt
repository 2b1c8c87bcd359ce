# All that sets two computations side by side.
file(GLOB sources CONFIGURE_DEPENDS *.cpp)
genscope_library(compare SOURCES ${sources} PUBLIC genscope::sequences)
