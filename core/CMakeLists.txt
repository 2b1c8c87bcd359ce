foreach(folder base trace sequences compare check charts io target session report)
    add_subdirectory(${folder})
endforeach()
