# Only the readers are built, with Clang's libFuzzer and sanitizers. None of them needs LibTorch or Qt.
add_compile_options(-fsanitize=fuzzer-no-link)
add_link_options(-fsanitize=fuzzer)
add_subdirectory(${PROJECT_SOURCE_DIR}/core/base core/base)
# The JSON parser is the hot code. The rest takes longer to optimise than a short run would gain.
add_compile_options(-O0)
foreach(folder engine/text trace channel sequences compare check io target)
    add_subdirectory(${PROJECT_SOURCE_DIR}/core/${folder} core/${folder})
endforeach()

function(genscope_fuzzer name library)
    add_executable(fuzz-${name} ${name}.cpp)
    target_link_libraries(fuzz-${name} PRIVATE genscope::${library})
endfunction()
genscope_fuzzer(tensors io)
genscope_fuzzer(tokenizer text)
genscope_fuzzer(trace check)
genscope_fuzzer(protocol target)
