foreach(folder base text trace check io device cache model model/families generate)
    add_subdirectory(${folder})
endforeach()
