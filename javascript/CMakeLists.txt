# gradloom.mjs is Emscripten's loader for gradloom.wasm, followed by the API in api.mjs.
set(exports malloc free gl_error_message gl_load_memory gl_free gl_count gl_info gl_set gl_run gl_get gl_get_output
  gl_save_memory gl_free_memory)
list(TRANSFORM exports PREPEND _)
list(JOIN exports , exports)

# All the code is in the library, but CMake wants a source.
file(CONFIGURE OUTPUT empty.cpp CONTENT "")
add_executable(gradloom_wasm ${CMAKE_CURRENT_BINARY_DIR}/empty.cpp)
target_link_libraries(gradloom_wasm PRIVATE gradloom)
target_link_options(gradloom_wasm PRIVATE
  # Above -O1 Binaryen runs, which would reorder the kernels, and conda-forge's is too old for its Emscripten.
  -O1 -Wno-version-check -Wl,--compress-relocations,--strip-debug
  --no-entry -sEXPORTED_FUNCTIONS=${exports} -sEXPORTED_RUNTIME_METHODS=HEAPU8,UTF8ToString
  -sMODULARIZE -sEXPORT_NAME=createRuntime -sENVIRONMENT=web,worker,node -sFILESYSTEM=0
  --extern-post-js=${CMAKE_CURRENT_SOURCE_DIR}/api.mjs
  # Up to 2 GB, an address is the same number to JavaScript whether it is signed or not.
  -sALLOW_MEMORY_GROWTH -sMAXIMUM_MEMORY=2GB
  # One kernel keeps 64 KB of sums on the stack, which is all that it has by default. Placed first, it traps on overflow.
  -sSTACK_SIZE=2MB -Wl,--stack-first)
set_target_properties(gradloom_wasm PROPERTIES OUTPUT_NAME gradloom SUFFIX .mjs
  RUNTIME_OUTPUT_DIRECTORY ${CMAKE_BINARY_DIR} LINK_DEPENDS ${CMAKE_CURRENT_SOURCE_DIR}/api.mjs)
configure_file(gradloom.d.mts ${CMAKE_BINARY_DIR} COPYONLY)
