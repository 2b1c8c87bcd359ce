genscope_library(base
    SOURCES byte_level.cpp dtype.cpp home.cpp host_memory.cpp json.cpp log.cpp mapped_file.cpp scratch.cpp settings_file.cpp shape.cpp
        shell.cpp strings.cpp text_encoding.cpp
    PUBLIC deps::fmt deps::json deps::spdlog Threads::Threads
    PRIVATE deps::rapidjson)
target_compile_definitions(genscope_base PUBLIC GENSCOPE_VERSION="${PROJECT_VERSION}")
