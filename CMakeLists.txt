cmake_minimum_required(VERSION 3.20)
project(gradloom VERSION 0.1.0 LANGUAGES CXX)

option(GRADLOOM_PYTHON "Build the Python extension module" OFF)
option(GRADLOOM_UNITY "Compile each layer as one file: faster from scratch, slower after an edit" OFF)
option(GRADLOOM_TESTS "Build the C++ tests and the example" OFF)
option(GRADLOOM_SANITIZE "Build with AddressSanitizer and UBSan, and test the thread pool with ThreadSanitizer" OFF)
option(GRADLOOM_FUZZ "Build the libFuzzer target for saved graphs, with sanitizers and only the baseline kernels" OFF)
option(GRADLOOM_WERROR "Treat warnings as errors" OFF)

if(NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release)
endif()
# Only the kernels gain from more optimization, and they ask for it themselves.
set(CMAKE_CXX_FLAGS_RELEASE "-O1 -DNDEBUG")
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
# Integer tensors wrap on overflow, as in NumPy.
add_compile_options(-Wall -Wextra -Wno-missing-field-initializers -fwrapv $<$<BOOL:${GRADLOOM_WERROR}>:-Werror>)

if(GRADLOOM_TESTS)
  enable_testing()
endif()
add_subdirectory(cpp)
