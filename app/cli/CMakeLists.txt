genscope_library(commands
    SOURCES check.cpp command_line.cpp diff.cpp generated.cpp inputs.cpp inspect.cpp output.cpp record.cpp refusals.cpp run.cpp run_options.cpp
            run_script.cpp run_target.cpp session.cpp show.cpp tensor_files.cpp
    PUBLIC genscope::io genscope::report genscope::session genscope::target PRIVATE deps::cli11)
genscope_program(genscope-cli SOURCES main.cpp PRIVATE genscope::commands)
