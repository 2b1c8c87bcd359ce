foreach(folder base trace channel sequences compare check charts io target ssh session report)
    add_subdirectory(${folder})
endforeach()
