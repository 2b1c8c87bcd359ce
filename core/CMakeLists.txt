foreach(folder base trace check charts io session report target)
    add_subdirectory(${folder})
endforeach()
