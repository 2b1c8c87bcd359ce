add_executable(genscope-cli main.cpp arguments.cpp check.cpp doctor.cpp inspect.cpp output.cpp run.cpp show.cpp tokenize.cpp)
target_link_libraries(genscope-cli PRIVATE genscope::generate genscope::report deps::cli11)
