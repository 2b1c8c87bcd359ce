# The programs look for the built-in models in ../share/genscope, beside their own folder.
file(GLOB demo_files CONFIGURE_DEPENDS RELATIVE ${CMAKE_CURRENT_SOURCE_DIR} demo/* lessons/*/*)
foreach(name IN LISTS demo_files)
    configure_file(${name} ${PROJECT_BINARY_DIR}/share/genscope/${name} COPYONLY)
endforeach()
