// What the fuzzer of saved graphs and its short, seeded run share.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>

namespace gradloom::testing {

enum class Outcome { Refused, Loaded, Ran };

// Loads a saved graph. If it is quick enough, runs it on both backends and saves it again.
// Throws if gradloom reports a fault of its own.
Outcome load_and_run(std::string_view file);
// Changes the nodes and statements of a saved graph, often so that it still loads. Gives back any other file as it is.
std::string with_changed_graph(std::string_view file, uint32_t seed);

}  // namespace gradloom::testing
