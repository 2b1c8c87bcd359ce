add_executable(genscope main.cpp)
target_link_libraries(genscope PRIVATE genscope::ui)
