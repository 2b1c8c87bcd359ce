# The definition of a projection is shared with the engine's kernels, of which only that header is needed.
add_library(genscope::summaries INTERFACE IMPORTED)
set_target_properties(genscope::summaries PROPERTIES GENSCOPE_FOLDERS kernels)

set(sources capture.cpp entry.cpp ggml.cpp graph.cpp model_file.cpp nodes.cpp recording.cpp sequences.cpp step.cpp)
set(uses genscope::channel genscope::summaries)
add_library(genscope-ggml MODULE ${sources})
target_link_libraries(genscope-ggml PRIVATE ${uses})
target_compile_options(genscope-ggml PRIVATE -fopenmp-simd -fno-trapping-math)
# The program has its own copies of JSON and logging libraries, which must not be mixed with these.
target_link_options(genscope-ggml PRIVATE -Wl,--exclude-libs,ALL,-Bsymbolic,--as-needed)
genscope_guard(genscope-ggml ${uses})

# Every process of the program loads this one, so it needs only the C library.
add_library(genscope-preload MODULE preload.cpp)
target_include_directories(genscope-preload PRIVATE ${PROJECT_SOURCE_DIR})
target_link_libraries(genscope-preload PRIVATE ${CMAKE_DL_LIBS} Threads::Threads)
target_link_options(genscope-preload PRIVATE -Wl,--as-needed)

set_target_properties(genscope-ggml genscope-preload PROPERTIES
    CXX_VISIBILITY_PRESET hidden LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/lib/genscope)
add_dependencies(genscope-cli genscope-ggml genscope-preload)
