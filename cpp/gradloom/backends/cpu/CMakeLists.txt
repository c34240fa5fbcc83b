option(GRADLOOM_WIDE_VECTORS "Add the instruction set 'wide': the kernels at AVX-512's width, for any CPU to test" OFF)

# Compiles `sources` of isa/ once more, for vectors of `bytes`. Any further arguments are compiler flags.
function(gradloom_add_isa name sources bytes)
  list(TRANSFORM sources PREPEND isa/)
  add_library(gradloom_${name} OBJECT ${sources})
  target_compile_features(gradloom_${name} PRIVATE cxx_std_20)
  target_include_directories(gradloom_${name} PRIVATE ${CMAKE_CURRENT_SOURCE_DIR}/../../..)
  target_compile_definitions(gradloom_${name} PRIVATE GRADLOOM_ISA=${name} GRADLOOM_VECTOR_BYTES=${bytes})
  target_compile_options(gradloom_${name} PRIVATE
    -O2 -ftree-vectorize -ffp-contract=fast -fno-math-errno -Wno-psabi
    $<$<CXX_COMPILER_ID:GNU>:-fvect-cost-model=dynamic -fpeel-loops -fno-tree-ter -fno-tree-loop-distribute-patterns>
    $<$<CXX_COMPILER_ID:Clang,AppleClang>:-Wno-missing-braces -Wno-bitwise-conditional-parentheses -Wno-unknown-pragmas>
    # Otherwise a change to any other file moves the loops across cache lines, and their speed by a twentieth.
    $<$<NOT:$<BOOL:${EMSCRIPTEN}>>:-falign-functions=64> $<$<CXX_COMPILER_ID:GNU>:-falign-loops=64>
    # Registers allocated loop by loop leave moves and spills among a tile's sums.
    $<$<CXX_COMPILER_ID:GNU>:-fira-region=one> ${ARGN})
  if(WIN32 AND CMAKE_CXX_COMPILER_ID STREQUAL GNU AND bytes GREATER 16)
    # There, GCC moves wide vectors to the stack as if it had aligned it for them.
    target_compile_options(gradloom_${name} PRIVATE -Wa,-muse-unaligned-vector-move)
  endif()
  set_target_properties(gradloom_${name} PROPERTIES UNITY_BUILD OFF)
  target_sources(gradloom PRIVATE $<TARGET_OBJECTS:gradloom_${name}>)
endfunction()

# The loops around the kernels run once per tile or per element.
set_source_files_properties(
  gemm/blocked_job.cpp gemm/macro_kernel.cpp gemm/sparse_job.cpp
  gemm/sparse_convolution.cpp gemm/sparse_filter_gradient.cpp gemm/sparse_matmul.cpp
  maps/map_job.cpp maps/map_program.cpp primitives/indexing_jobs.cpp primitives/row_jobs.cpp kernel_table.cpp
  primitives/attention_jobs.cpp quantized/quantized.cpp
  TARGET_DIRECTORY gradloom PROPERTIES COMPILE_OPTIONS $<$<NOT:$<BOOL:${GRADLOOM_SANITIZE}>>:-O2>)

set(all_kernels kernels.cpp quantized_kernels.cpp)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "^(aarch64|arm64)$")
  # On Arm, GCC moves loads up before it allocates registers, and then spills them.
  set(neon $<$<CXX_COMPILER_ID:GNU>:-fno-schedule-insns>)
  gradloom_add_isa(neon "${all_kernels}" 16 ${neon})
  gradloom_add_isa(neon_sdot quantized_kernels.cpp 16 ${neon} $<$<NOT:$<PLATFORM_ID:Darwin>>:-march=armv8.2-a+dotprod>)
else()
  gradloom_add_isa(baseline "${all_kernels}" 16)
endif()
if(CMAKE_SYSTEM_PROCESSOR MATCHES "^(x86_64|AMD64|amd64)$" AND NOT GRADLOOM_FUZZ)
  set(avx2 -mavx2 -mfma -mf16c)
  set(avx512 ${avx2} -mavx512f -mavx512dq -mavx512bw -mavx512vl)
  gradloom_add_isa(avx2 "${all_kernels}" 32 ${avx2})
  gradloom_add_isa(avx2_vnni quantized_kernels.cpp 32 ${avx2} -mavxvnni)
  gradloom_add_isa(avx512 "${all_kernels}" 64 ${avx512})
  gradloom_add_isa(avx512_vnni quantized_kernels.cpp 64 ${avx512} -mavx512vnni)
  gradloom_add_isa(avx512_quads quad_kernels.cpp 64 ${avx512})
  gradloom_add_isa(avx512_bf16 pair_kernels.cpp 64 ${avx512} -mavx512bf16)
endif()
if(GRADLOOM_WIDE_VECTORS)
  gradloom_add_isa(wide kernels.cpp 64 -O1)
  target_compile_definitions(gradloom PRIVATE GRADLOOM_WIDE_VECTORS)
endif()
