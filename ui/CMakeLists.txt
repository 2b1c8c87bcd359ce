file(GLOB sources CONFIGURE_DEPENDS state/* widgets/* panels/* window/*)
genscope_library(ui SOURCES ${sources} PUBLIC genscope::io genscope::report genscope::session genscope::target deps::qcustomplot)
set_target_properties(genscope_ui PROPERTIES AUTOMOC ON)
target_compile_definitions(genscope_ui PUBLIC QT_NO_KEYWORDS)
