set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS schema.sql)
file(READ schema.sql schema)
file(CONFIGURE OUTPUT schema.inc CONTENT "R\"sql(@schema@)sql\"\n" @ONLY)

genscope_library(trace
    SOURCES codec.cpp columns.cpp copy.cpp cut.cpp database.cpp describe.cpp outline_codec.cpp reader.cpp
        reader_tables.cpp records.cpp step_loading.cpp upgrade.cpp validate.cpp writer.cpp writer_lock.cpp
    PUBLIC genscope::base
    PRIVATE deps::simdjson deps::sqlite)
target_include_directories(genscope_trace PRIVATE ${CMAKE_CURRENT_BINARY_DIR})
