// The libFuzzer target for saved graphs, which `make fuzz-graphs` runs.
#include "graph_mutation.h"

extern "C" size_t LLVMFuzzerMutate(uint8_t* data, size_t size, size_t capacity);

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  gradloom::testing::load_and_run({reinterpret_cast<const char*>(data), size});
  return 0;
}

// Changed bytes test the parser, but seldom give a graph that gets as far as the passes and the kernels.
extern "C" size_t LLVMFuzzerCustomMutator(uint8_t* data, size_t size, size_t capacity, unsigned seed) {
  if (seed % 2 == 0) return LLVMFuzzerMutate(data, size, capacity);
  const std::string_view file(reinterpret_cast<const char*>(data), size);
  const std::string changed = gradloom::testing::with_changed_graph(file, seed);
  if (changed == file || changed.size() > capacity) return LLVMFuzzerMutate(data, size, capacity);
  return changed.copy(reinterpret_cast<char*>(data), capacity);
}
