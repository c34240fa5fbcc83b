include(CMakePackageConfigHelpers)
include(GNUInstallDirs)
find_package(Threads REQUIRED)

# A target whose GRADLOOM_OWN_SANITIZER property is set is left out, as ThreadSanitizer excludes these two.
set(sanitizers -fsanitize=address,undefined)
if(GRADLOOM_SANITIZE)
  set(sanitize ${sanitizers} -fno-sanitize-recover=all -fno-omit-frame-pointer -g1)
  add_compile_options("$<$<NOT:$<BOOL:$<TARGET_PROPERTY:GRADLOOM_OWN_SANITIZER>>>:${sanitize}>")
endif()

if(GRADLOOM_FUZZ)
  add_compile_options(${sanitizers} -fsanitize=fuzzer-no-link -fno-sanitize-recover=all -g1)
  add_compile_definitions(GRADLOOM_BASELINE_ONLY _GLIBCXX_ASSERTIONS)
endif()

# Adds the sources in and below a folder to a target. A unity build compiles them as one file.
function(gradloom_add_folder target folder)
  get_filename_component(group ${folder} NAME)
  file(GLOB_RECURSE sources CONFIGURE_DEPENDS gradloom/${folder}/*.cpp)
  list(FILTER sources EXCLUDE REGEX "/isa/[^/]*$")  # Compiled once per instruction set.
  target_sources(${target} PRIVATE ${sources})
  set_source_files_properties(${sources} PROPERTIES UNITY_GROUP "${group}")
  set_target_properties(${target} PROPERTIES UNITY_BUILD "${GRADLOOM_UNITY}" UNITY_BUILD_MODE GROUP)
endfunction()

add_library(gradloom STATIC)
add_library(gradloom::gradloom ALIAS gradloom)
foreach(folder core ops autodiff passes plan backends/reference backends/cpu files c_api)
  gradloom_add_folder(gradloom ${folder})
endforeach()
# GCC warns about its file-local member types when it is included rather than compiled.
set_source_files_properties(gradloom/backends/cpu/runtime/thread_pool.cpp PROPERTIES SKIP_UNITY_BUILD_INCLUSION ON)
# The system's headers define macros that no other file should see.
set_source_files_properties(gradloom/core/system.cpp PROPERTIES SKIP_UNITY_BUILD_INCLUSION ON)
# A fused multiply-add would make quantized bytes and values depend on the machine.
set_source_files_properties(gradloom/core/quantized.cpp gradloom/core/quantizing.cpp
  PROPERTIES COMPILE_OPTIONS "-O2;-ffp-contract=off")
target_compile_features(gradloom PUBLIC cxx_std_20)
target_include_directories(gradloom PUBLIC
  $<BUILD_INTERFACE:${CMAKE_CURRENT_SOURCE_DIR}> $<INSTALL_INTERFACE:${CMAKE_INSTALL_INCLUDEDIR}>)
target_link_libraries(gradloom PUBLIC Threads::Threads)
if(GRADLOOM_SANITIZE)
  target_link_options(gradloom PUBLIC ${sanitizers})
endif()

add_subdirectory(gradloom/backends/cpu)
# With every check inline, the unrolled kernels take minutes to compile. So the checks are calls, only the baseline copy
# has UBSan's, and a copy that differs from another only in its dot product has none.
foreach(isa baseline avx2 avx2_vnni avx512 avx512_vnni avx512_bf16 avx512_quads wide)
  if(GRADLOOM_SANITIZE AND TARGET gradloom_${isa})
    target_compile_options(gradloom_${isa} PRIVATE -O1 -fno-sanitize-address-use-after-scope
      $<$<CXX_COMPILER_ID:GNU>:--param=asan-instrumentation-with-call-threshold=0>)
    if(isa MATCHES "_vnni$")
      target_compile_options(gradloom_${isa} PRIVATE -fno-sanitize=all)
    elseif(NOT isa STREQUAL baseline)
      target_compile_options(gradloom_${isa} PRIVATE -fno-sanitize=undefined)
    endif()
  endif()
endforeach()

set(package_folder ${CMAKE_INSTALL_LIBDIR}/cmake/gradloom)
write_basic_package_version_file(gradloomConfigVersion.cmake COMPATIBILITY SameMinorVersion)
install(TARGETS gradloom EXPORT gradloom)
install(DIRECTORY gradloom TYPE INCLUDE FILES_MATCHING PATTERN "*.h" PATTERN bindings EXCLUDE)
install(EXPORT gradloom NAMESPACE gradloom:: FILE gradloomTargets.cmake DESTINATION ${package_folder})
install(FILES gradloomConfig.cmake ${CMAKE_CURRENT_BINARY_DIR}/gradloomConfigVersion.cmake DESTINATION ${package_folder})

if(GRADLOOM_PYTHON)
  find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module)
  find_package(pybind11 CONFIG REQUIRED)
  pybind11_add_module(_core NO_EXTRAS)
  gradloom_add_folder(_core bindings)
  # On Windows, Python would not find the compiler's DLLs.
  target_link_libraries(_core PRIVATE gradloom $<$<BOOL:${MINGW}>:-static>)
  # Only a wheel asks for this component.
  install(TARGETS _core LIBRARY DESTINATION gradloom COMPONENT python EXCLUDE_FROM_ALL)
endif()

if(GRADLOOM_FUZZ)
  add_executable(graph_fuzzer tests/graph_fuzzer.cpp tests/graph_mutation.cpp)
  target_link_libraries(graph_fuzzer PRIVATE gradloom ${sanitizers} -fsanitize=fuzzer)
  # The fuzzer is not to explore the code that mutates.
  target_compile_options(graph_fuzzer PRIVATE -fno-sanitize=all)
  if(TARGET gradloom_baseline)
    target_compile_options(gradloom_baseline PRIVATE -O1)
  endif()
endif()

if(GRADLOOM_TESTS)
  add_subdirectory(tests)
endif()
