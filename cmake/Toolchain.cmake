set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
set(CMAKE_CXX_FLAGS_RELEASE "-O2")
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
# Headers take most of each file's time, so a library's files are compiled together. Their private names must differ.
set(CMAKE_UNITY_BUILD ON CACHE BOOL "Compile a library's files together. Without it, a change to one file builds sooner")
set(CMAKE_UNITY_BUILD_BATCH_SIZE 16)
set(CMAKE_RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/bin)
# `cmake --compile-no-warning-as-error` turns this off for a compiler newer than ours.
set(CMAKE_COMPILE_WARNING_AS_ERROR ON)
# Records are built with designated initialisers that leave fields at their defaults.
add_compile_options("$<$<COMPILE_LANGUAGE:CXX>:-Wall;-Wextra;-Wpedantic;-Wshadow;-Wno-missing-field-initializers>")
if(CMAKE_CXX_COMPILER_ID STREQUAL "GNU" AND CMAKE_CXX_COMPILER_VERSION VERSION_LESS 13)
    # GCC 12 sees overlapping copies in plain std::string code (its bug 105329).
    add_compile_options($<$<COMPILE_LANGUAGE:CXX>:-Wno-restrict>)
endif()

if(GENSCOPE_SANITIZE OR GENSCOPE_FUZZ)
    set(sanitizers -fsanitize=address,undefined -fno-sanitize-recover=undefined)
    add_compile_options("$<$<COMPILE_LANGUAGE:CXX>:${sanitizers};-O1;-g1;-fno-omit-frame-pointer>")
    add_compile_definitions(_GLIBCXX_ASSERTIONS)
    add_link_options(${sanitizers})
    # The added checks make the optimiser warn of paths that cannot be taken.
    set(CMAKE_COMPILE_WARNING_AS_ERROR OFF)
endif()

find_program(GENSCOPE_CCACHE ccache)
if(GENSCOPE_CCACHE)
    set(CMAKE_CXX_COMPILER_LAUNCHER ${GENSCOPE_CCACHE})
endif()

set(GENSCOPE_HAS_NVCC OFF)
if(GENSCOPE_CUDA AND GENSCOPE_ENGINE)
    # The toolkit's installer does not put nvcc on the PATH. A toolkit that is installed later is found too.
    if(NOT CMAKE_CUDA_COMPILER)
        unset(CMAKE_CUDA_COMPILER CACHE)
        find_program(nvcc nvcc HINTS ENV CUDA_HOME ENV CUDA_PATH PATHS /usr/local/cuda /opt/cuda PATH_SUFFIXES bin NO_CACHE)
        if(nvcc AND NOT DEFINED ENV{CUDACXX})
            set(ENV{CUDACXX} ${nvcc})
        endif()
    endif()
    include(CheckLanguage)
    check_language(CUDA)
    if(CMAKE_CUDA_COMPILER)
        # Machine code for Ampere, which Ada also runs, and for Hopper; later GPUs compile the sm_90 PTX on first use.
        set(CMAKE_CUDA_ARCHITECTURES "80-real;90" CACHE STRING "GPUs to build for")
        set(CMAKE_CUDA_STANDARD 17)
        enable_language(CUDA)
        set(GENSCOPE_HAS_NVCC ON)
    endif()
endif()
message(STATUS "CUDA kernels: ${GENSCOPE_HAS_NVCC}")

# A target may include only its own folder and those of the targets that it links. The build fails otherwise.
function(genscope_guard target)
    file(RELATIVE_PATH folders ${PROJECT_SOURCE_DIR} ${CMAKE_CURRENT_SOURCE_DIR})
    foreach(other IN LISTS ARGN)
        if(other MATCHES "^genscope::")
            get_target_property(theirs ${other} GENSCOPE_FOLDERS)
            list(APPEND folders ${theirs})
        endif()
    endforeach()
    list(REMOVE_DUPLICATES folders)
    set_target_properties(${target} PROPERTIES GENSCOPE_FOLDERS "${folders}")
    get_target_property(files ${target} SOURCES)
    list(TRANSFORM files PREPEND ${CMAKE_CURRENT_SOURCE_DIR}/ REGEX "^[^/]")
    set(script ${PROJECT_SOURCE_DIR}/cmake/CheckIncludes.cmake)
    add_custom_command(OUTPUT ${target}.includes
        COMMAND ${CMAKE_COMMAND} "-Droot=${PROJECT_SOURCE_DIR}" "-Dfolders=${folders}" "-Dfiles=${files}" -P ${script}
        COMMAND ${CMAKE_COMMAND} -E touch ${target}.includes
        DEPENDS ${files} ${script} COMMENT "Checking what ${target} includes" VERBATIM)
    target_sources(${target} PRIVATE ${target}.includes)
endfunction()

# One static library a folder. A header is reachable only by its path from the root, so an include shows its layer.
function(genscope_library name)
    cmake_parse_arguments(ARG "" "" "SOURCES;PUBLIC;PRIVATE" ${ARGN})
    file(GLOB headers CONFIGURE_DEPENDS *.h)
    add_library(genscope_${name} STATIC ${ARG_SOURCES} ${headers})
    add_library(genscope::${name} ALIAS genscope_${name})
    target_include_directories(genscope_${name} PUBLIC ${PROJECT_SOURCE_DIR})
    target_link_libraries(genscope_${name} PUBLIC ${ARG_PUBLIC} PRIVATE ${ARG_PRIVATE})
    genscope_guard(genscope_${name} ${ARG_PUBLIC} ${ARG_PRIVATE})
endfunction()

function(genscope_program name)
    cmake_parse_arguments(ARG "" "" "SOURCES;PRIVATE" ${ARGN})
    add_executable(${name} ${ARG_SOURCES})
    target_link_libraries(${name} PRIVATE ${ARG_PRIVATE})
    genscope_guard(${name} ${ARG_PRIVATE})
endfunction()
