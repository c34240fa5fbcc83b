find_path(DOCTEST_INCLUDE_DIR doctest/doctest.h REQUIRED)
# A copy, so that a cross build does not put the host's /usr/include on its path.
configure_file(${DOCTEST_INCLUDE_DIR}/doctest/doctest.h include/doctest/doctest.h COPYONLY)

add_library(doctest_main OBJECT main.cpp)
target_include_directories(doctest_main SYSTEM PUBLIC ${CMAKE_CURRENT_BINARY_DIR}/include)
target_compile_definitions(doctest_main PUBLIC DOCTEST_CONFIG_SUPER_FAST_ASSERTS)
target_compile_features(doctest_main PUBLIC cxx_std_20)
set_target_properties(doctest_main PROPERTIES GRADLOOM_OWN_SANITIZER ON)
# The tests' own code gains less from optimization than it would cost to compile.
target_compile_options(doctest_main PUBLIC -O0)

add_library(test_helpers OBJECT helpers.cpp)
target_link_libraries(test_helpers PUBLIC gradloom doctest_main)

# Each file is a test of its own for ctest.
set(suites system core ops autodiff passes plan cpu transformer)
list(TRANSFORM suites APPEND _test.cpp OUTPUT_VARIABLE sources)
add_executable(gradloom_tests ${sources})
target_link_libraries(gradloom_tests PRIVATE test_helpers doctest_main)
set_target_properties(gradloom_tests PROPERTIES UNITY_BUILD "${GRADLOOM_UNITY}")
foreach(suite ${suites})
  add_test(NAME ${suite} COMMAND gradloom_tests --source-file=*/${suite}_test.cpp)
  list(APPEND tests ${suite})
endforeach()

# Apart, because it replaces operator new, which would hide some faults from AddressSanitizer.
add_executable(allocation_test allocation_test.cpp)
target_link_libraries(allocation_test PRIVATE test_helpers doctest_main)
add_test(NAME allocation COMMAND allocation_test)

set(fixtures ${PROJECT_SOURCE_DIR}/tests/fixtures)
add_executable(files_test files_test.cpp graph_mutation.cpp)
target_link_libraries(files_test PRIVATE test_helpers doctest_main)
target_compile_definitions(files_test PRIVATE GRADLOOM_FIXTURES="${fixtures}")
add_test(NAME files COMMAND files_test)
list(APPEND tests files)

add_executable(promise_test promise_test.cpp)
target_link_libraries(promise_test PRIVATE gradloom)
target_compile_options(promise_test PRIVATE -O0)
add_test(NAME promise COMMAND promise_test)

add_executable(thread_pool_test thread_pool_test.cpp ../gradloom/backends/cpu/runtime/thread_pool.cpp
  ../gradloom/core/system.cpp)
target_include_directories(thread_pool_test PRIVATE ..)
target_link_libraries(thread_pool_test PRIVATE doctest_main Threads::Threads)
if(GRADLOOM_SANITIZE)
  set_target_properties(thread_pool_test PROPERTIES GRADLOOM_OWN_SANITIZER ON)
  target_compile_options(thread_pool_test PRIVATE -fsanitize=thread -g1)
  target_link_options(thread_pool_test PRIVATE -fsanitize=thread)
endif()
add_test(NAME thread_pool COMMAND thread_pool_test)

set_tests_properties(${tests} allocation promise thread_pool PROPERTIES TIMEOUT 900 FAIL_REGULAR_EXPRESSION "test cases: +0 ")

if(NOT CMAKE_CROSSCOMPILING)
  set(prefix ${CMAKE_CURRENT_BINARY_DIR}/prefix)
  add_test(NAME install COMMAND ${CMAKE_COMMAND} --install ${PROJECT_BINARY_DIR} --prefix ${prefix})
  add_test(NAME example COMMAND ${CMAKE_CTEST_COMMAND}
    --build-and-test ${CMAKE_CURRENT_SOURCE_DIR}/../examples ${CMAKE_CURRENT_BINARY_DIR}/example
    --build-generator ${CMAKE_GENERATOR}
    --build-options -DCMAKE_PREFIX_PATH=${prefix} -DCMAKE_CXX_COMPILER=${CMAKE_CXX_COMPILER}
    --test-command spirals)
  add_test(NAME c_example COMMAND ${CMAKE_CTEST_COMMAND}
    --build-and-test ${CMAKE_CURRENT_SOURCE_DIR}/../examples/c ${CMAKE_CURRENT_BINARY_DIR}/c_example
    --build-generator ${CMAKE_GENERATOR}
    --build-options -DCMAKE_PREFIX_PATH=${prefix} -DCMAKE_CXX_COMPILER=${CMAKE_CXX_COMPILER}
    --test-command train ${fixtures}/saved-graphs-v1/classifier.gguf trained.gguf)
  set_tests_properties(install PROPERTIES FIXTURES_SETUP installed)
  set_tests_properties(example c_example PROPERTIES FIXTURES_REQUIRED installed)
endif()
