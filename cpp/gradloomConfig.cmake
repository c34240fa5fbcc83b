# A C program, too, is linked with the C++ library.
if(NOT CMAKE_CXX_COMPILER_LOADED)
  enable_language(CXX)
endif()
include(CMakeFindDependencyMacro)
find_dependency(Threads)
include(${CMAKE_CURRENT_LIST_DIR}/gradloomTargets.cmake)
