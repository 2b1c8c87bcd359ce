# A host that the user's ssh reaches. Its other half is app/recorder/genscope/remote.
file(GLOB sources CONFIGURE_DEPENDS *.cpp)
genscope_library(ssh SOURCES ${sources} PUBLIC genscope::target)
