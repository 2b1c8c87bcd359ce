# The programs look for the built-in models in ../share/genscope, beside their own folder.
file(GLOB demo_files CONFIGURE_DEPENDS RELATIVE ${CMAKE_CURRENT_SOURCE_DIR} demo/* lessons/*/*)
foreach(name IN LISTS demo_files)
    configure_file(${name} ${PROJECT_BINARY_DIR}/share/genscope/${name} COPYONLY)
endforeach()

# They run the recorder from there too, so a Python need not have installed it. The build's is a link to the source.
file(MAKE_DIRECTORY ${PROJECT_BINARY_DIR}/share/genscope/python)
file(CREATE_LINK ${PROJECT_SOURCE_DIR}/app/recorder/genscope ${PROJECT_BINARY_DIR}/share/genscope/python/genscope SYMBOLIC)

# Likewise the manual, which the window's Help shows.
file(MAKE_DIRECTORY ${PROJECT_BINARY_DIR}/share/doc/genscope)
foreach(name README.md CONTRIBUTING.md docs)
    file(CREATE_LINK ${PROJECT_SOURCE_DIR}/${name} ${PROJECT_BINARY_DIR}/share/doc/genscope/${name} SYMBOLIC)
endforeach()

# The window shows these where the user steps into a layer that the engine runs.
file(GLOB model_sources RELATIVE ${PROJECT_SOURCE_DIR}
    ${PROJECT_SOURCE_DIR}/core/engine/model/[dl]*.cpp ${PROJECT_SOURCE_DIR}/core/engine/model/modules/*.cpp)
foreach(name IN LISTS model_sources)
    configure_file(${PROJECT_SOURCE_DIR}/${name} ${PROJECT_BINARY_DIR}/share/genscope/source/${name} COPYONLY)
endforeach()
