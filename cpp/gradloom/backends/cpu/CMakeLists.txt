option(GRADLOOM_WIDE_VECTORS "Add the instruction set 'wide': the kernels at AVX-512's width, for any CPU to test" OFF)

# Compiles the kernels once more, for vectors of `bytes`. Any further arguments are compiler flags.
function(gradloom_add_isa name bytes)
  add_library(gradloom_${name} OBJECT isa/kernels.cpp)
  target_compile_features(gradloom_${name} PRIVATE cxx_std_20)
  target_include_directories(gradloom_${name} PRIVATE ${CMAKE_CURRENT_SOURCE_DIR}/../../..)
  target_compile_definitions(gradloom_${name} PRIVATE GRADLOOM_ISA=${name} GRADLOOM_VECTOR_BYTES=${bytes})
  target_compile_options(gradloom_${name} PRIVATE
    -O2 -ftree-vectorize -ffp-contract=fast -fno-math-errno -Wno-psabi
    $<$<CXX_COMPILER_ID:GNU>:-fvect-cost-model=dynamic -fpeel-loops -fno-tree-ter -fno-tree-loop-distribute-patterns>
    # Registers allocated loop by loop leave moves and spills among a tile's sums.
    $<$<CXX_COMPILER_ID:GNU>:-fira-region=one> ${ARGN})
  set_target_properties(gradloom_${name} PROPERTIES UNITY_BUILD OFF)
  target_sources(gradloom PRIVATE $<TARGET_OBJECTS:gradloom_${name}>)
endfunction()

# The loops around the kernels run once per tile or per element.
set_source_files_properties(
  gemm/blocked_job.cpp gemm/macro_kernel.cpp gemm/sparse_job.cpp
  maps/map_job.cpp maps/map_program.cpp primitives/indexing_jobs.cpp primitives/row_jobs.cpp kernel_table.cpp
  TARGET_DIRECTORY gradloom PROPERTIES COMPILE_OPTIONS $<$<NOT:$<BOOL:${GRADLOOM_SANITIZE}>>:-O2>)

if(CMAKE_SYSTEM_PROCESSOR MATCHES "^(aarch64|arm64)$")
  gradloom_add_isa(neon 16)
else()
  gradloom_add_isa(baseline 16)
endif()
if(CMAKE_SYSTEM_PROCESSOR MATCHES "^(x86_64|AMD64|amd64)$")
  gradloom_add_isa(avx2 32 -mavx2 -mfma -mf16c)
  gradloom_add_isa(avx512 64 -mavx2 -mfma -mf16c -mavx512f -mavx512dq -mavx512bw -mavx512vl)
endif()
if(GRADLOOM_WIDE_VECTORS)
  gradloom_add_isa(wide 64 -O1)
  target_compile_definitions(gradloom PRIVATE GRADLOOM_WIDE_VECTORS)
endif()
