# Every *_test.cpp is one Qt Test program. Those of one library share its precompiled header.
function(genscope_tests library header)
    file(GLOB_RECURSE sources CONFIGURE_DEPENDS ${ARGN})
    foreach(source IN LISTS sources)
        get_filename_component(name ${source} NAME_WE)
        add_executable(${name} ${source})
        target_link_libraries(${name} PRIVATE genscope::${library})
        set_target_properties(${name} PROPERTIES AUTOMOC ON UNITY_BUILD OFF)
        # Optimising would only slow the build. Benchmarks must not do this: the linker gives the libraries the
        # program's own slow copies of templates.
        target_compile_options(${name} PRIVATE -O0)
        if(DEFINED first)
            target_precompile_headers(${name} REUSE_FROM ${first})
        else()
            target_precompile_headers(${name} PRIVATE ${header})
            set(first ${name})
        endif()
        add_test(NAME ${name} COMMAND ${name})
        set_tests_properties(${name} PROPERTIES TIMEOUT 900
            ENVIRONMENT "QT_QPA_PLATFORM=offscreen;OMP_NUM_THREADS=1;GENSCOPE_PYTHON=${GENSCOPE_PYTHON}")
        if(NOT library STREQUAL trace_support)
            set_tests_properties(${name} PROPERTIES FIXTURES_REQUIRED fixtures)
            add_dependencies(${name} genscope-engine)
        endif()
    endforeach()
endfunction()

if(GENSCOPE_ENGINE)
    add_subdirectory(gpu)
    add_test(NAME installed COMMAND ${PROJECT_SOURCE_DIR}/packaging/smoke-test.sh ${PROJECT_BINARY_DIR})
    foreach(program step target)
        add_executable(${program}-timer bench/${program}_timer.cpp)
        target_link_libraries(${program}-timer PRIVATE genscope::generate genscope::session)
    endforeach()

    set(fixtures ${PROJECT_BINARY_DIR}/fixtures)
    add_test(NAME fixtures COMMAND ${GENSCOPE_PYTHON} ${CMAKE_CURRENT_SOURCE_DIR}/fixtures/make.py ${fixtures})
    set_tests_properties(fixtures PROPERTIES FIXTURES_SETUP fixtures)

    set(pytest ${GENSCOPE_PYTHON} -m pytest -q)
    # In parts, so that both cores have work to the end.
    set(app ${CMAKE_CURRENT_SOURCE_DIR}/app)
    add_test(NAME recorder COMMAND ${pytest} ${app}/recorder)
    add_test(NAME comparisons COMMAND ${pytest} ${app}/compare)
    add_test(NAME programs COMMAND ${pytest} ${app} --ignore ${app}/recorder --ignore ${app}/compare)
    set_tests_properties(recorder comparisons programs PROPERTIES
        FIXTURES_REQUIRED fixtures ENVIRONMENT "GENSCOPE_BUILD=${PROJECT_BINARY_DIR}")
    set_tests_properties(recorder PROPERTIES COST 900) # the longest, so it starts first
    set_tests_properties(comparisons programs PROPERTIES COST 300)
    add_test(NAME reports COMMAND ${pytest} ${CMAKE_CURRENT_SOURCE_DIR}/reports)
    set_tests_properties(reports PROPERTIES ENVIRONMENT "GENSCOPE_BUILD=${PROJECT_BINARY_DIR};OMP_NUM_THREADS=1")
endif()

# Not required, so that a server without Qt can still run the other tests.
find_package(Qt6 6.4 QUIET COMPONENTS Test)
if(NOT TARGET Qt6::Test)
    message(STATUS "Qt Test was not found, so the C++ tests are left out")
    add_test(NAME core COMMAND ${CMAKE_COMMAND} -E echo "Skipped: Qt Test was not found.")
    set_tests_properties(core PROPERTIES SKIP_REGULAR_EXPRESSION Skipped)
    return()
endif()

add_subdirectory(support/trace)
genscope_tests(trace_support support/trace/checks.h
    core/base/*_test.cpp core/charts/*_test.cpp core/check/*_test.cpp core/compare/*_test.cpp)

if(GENSCOPE_ENGINE)
    genscope_library(test_support SOURCES support/fixtures.cpp PUBLIC genscope::generate genscope::trace_support)
    target_compile_definitions(genscope_test_support PUBLIC GENSCOPE_FIXTURES="${fixtures}")
    genscope_tests(test_support support/fixtures.h
        core/engine/*_test.cpp core/io/*_test.cpp core/trace/*_test.cpp kernels/*_test.cpp)
endif()

if(GENSCOPE_ENGINE AND GENSCOPE_GUI)
    genscope_library(window_driver SOURCES ui/driver.cpp PUBLIC genscope::test_support genscope::ui)
    genscope_tests(window_driver ui/driver.h ui/*_test.cpp)

    add_executable(tour-pictures EXCLUDE_FROM_ALL ui/tour_pictures.cpp)
    add_executable(window-bench EXCLUDE_FROM_ALL bench/window_bench.cpp)
    foreach(program tour-pictures window-bench)
        target_link_libraries(${program} PRIVATE genscope::window_driver)
        add_dependencies(${program} genscope-engine)
    endforeach()
endif()
