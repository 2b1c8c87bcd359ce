foreach(folder base text trace check report io device cache model model/families generate)
    add_subdirectory(${folder})
endforeach()
