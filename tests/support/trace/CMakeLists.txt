genscope_library(trace_support SOURCES checks.cpp sound_run.cpp text_trace.cpp PUBLIC genscope::report Qt6::Test)
target_compile_definitions(genscope_trace_support PUBLIC QT_NO_KEYWORDS GENSCOPE_TEST_SOURCES="${PROJECT_SOURCE_DIR}/tests")
