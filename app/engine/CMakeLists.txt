genscope_program(genscope-engine
    SOURCES check.cpp doctor.cpp inspect.cpp main.cpp device_self_test.cpp run.cpp serve.cpp tokenize.cpp
    PRIVATE genscope::commands genscope::generate)
# genscope-cli hands it the commands that run a model, so whoever builds that gets both.
add_dependencies(genscope-cli genscope-engine)
