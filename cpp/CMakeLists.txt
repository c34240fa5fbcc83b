find_package(Threads REQUIRED)

file(GLOB core_sources CONFIGURE_DEPENDS
  gradloom/core/*.cpp gradloom/ops/*.cpp gradloom/autodiff/*.cpp gradloom/passes/*.cpp gradloom/plan/*.cpp
  gradloom/backends/reference/*.cpp gradloom/backends/cpu/*.cpp)
add_library(gradloom STATIC ${core_sources})
add_library(gradloom::gradloom ALIAS gradloom)
target_compile_features(gradloom PUBLIC cxx_std_20)
target_include_directories(gradloom PUBLIC $<BUILD_INTERFACE:${CMAKE_CURRENT_SOURCE_DIR}> $<INSTALL_INTERFACE:include>)
target_link_libraries(gradloom PUBLIC Threads::Threads)
if(EXISTS ${CMAKE_CURRENT_SOURCE_DIR}/gradloom/backends/cpu/CMakeLists.txt)
  add_subdirectory(gradloom/backends/cpu)
endif()

if(GRADLOOM_PYTHON)
  find_package(Python 3.10 REQUIRED COMPONENTS Interpreter Development.Module)
  find_package(pybind11 CONFIG REQUIRED)
  file(GLOB binding_sources CONFIGURE_DEPENDS gradloom/bindings/*.cpp)
  pybind11_add_module(_core NO_EXTRAS ${binding_sources})
  target_link_libraries(_core PRIVATE gradloom)
  install(TARGETS _core LIBRARY DESTINATION gradloom COMPONENT python)
endif()
