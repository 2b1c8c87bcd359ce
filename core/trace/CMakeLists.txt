# The recorder reads these two files as well.
foreach(file schema.sql secrets.txt)
    set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${file})
    get_filename_component(name ${file} NAME_WE)
    file(READ ${file} text)
    file(CONFIGURE OUTPUT ${name}.inc CONTENT "R\"text(@text@)text\"\n" @ONLY)
endforeach()

# The records are made while configuring, so that editors and linters find them before any build.
find_package(Python3 3.10 REQUIRED COMPONENTS Interpreter)
set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS schema.py generate.py)
execute_process(COMMAND_ERROR_IS_FATAL ANY COMMAND ${Python3_EXECUTABLE} ${CMAKE_CURRENT_SOURCE_DIR}/generate.py
    ${PROJECT_BINARY_DIR}/generated/core/trace ${PROJECT_BINARY_DIR}/share/doc/genscope/trace-fields.md)

genscope_library(trace
    SOURCES codec.cpp columns.cpp copy.cpp cut.cpp database.cpp describe.cpp held_tensor.cpp outline_codec.cpp reader.cpp
        reader_tables.cpp records.cpp secrets.cpp step_loading.cpp trace_file.cpp upgrade.cpp validate.cpp
        vocabulary.cpp writer.cpp writer_lock.cpp
    PUBLIC genscope::base
    PRIVATE deps::pcre2 deps::simdjson deps::sqlite)
target_include_directories(genscope_trace PUBLIC ${PROJECT_BINARY_DIR}/generated PRIVATE ${CMAKE_CURRENT_BINARY_DIR})
