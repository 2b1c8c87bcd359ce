file(GLOB sources CONFIGURE_DEPENDS *.cpp rules/*.cpp)
# It declares the rules, so it comes before any that a unity build compiles with it.
list(REMOVE_ITEM sources ${CMAKE_CURRENT_SOURCE_DIR}/rules.cpp)
genscope_library(check SOURCES rules.cpp ${sources} PUBLIC genscope::compare)
