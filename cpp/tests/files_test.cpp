// Weight files, saved graphs and the C API. tests/files has the cases that need no sanitizer.
#include <cstring>
#include <fstream>
#include <random>

#include "gradloom/gradloom_c.h"
#include "graph_mutation.h"
#include "helpers.h"

namespace gradloom::testing {
namespace {

const std::filesystem::path kFixtures = GRADLOOM_FIXTURES, kRecorded = kFixtures / "saved-graphs-v1";

using GraphHandle = std::unique_ptr<gl_graph, decltype(&gl_free)>;

std::string contents_of(const std::filesystem::path& path) {
  std::ifstream file(path, std::ios::binary);
  return {std::istreambuf_iterator<char>(file), {}};
}

GraphHandle loaded_from(const std::string& file) {
  const gl_options options{.threads = 1};
  gl_graph* graph = nullptr;
  REQUIRE(gl_load_memory(file.data(), file.size(), &options, &graph) == GL_OK);
  return {graph, gl_free};
}

float train_classifier(gl_graph* graph, int64_t label) {
  const std::vector<float> points(128, 0.5f);
  const std::vector<int64_t> labels(64, label);
  float loss = 0;
  REQUIRE(gl_set(graph, "points", points.data(), 512) == GL_OK);
  REQUIRE(gl_set(graph, "labels", labels.data(), 512) == GL_OK);
  return gl_run(graph) == GL_OK && gl_get_output(graph, 0, &loss, 4) == GL_OK ? loss : NAN;
}

bool error_says(std::string_view part) { return std::string_view(gl_error_message()).find(part) != part.npos; }

TEST_CASE("the weights that Python wrote are read, and written back the same") {
  const ContextPtr context = reference_context();
  const Weights quantized = load_weights(context, kFixtures / "0.1.0/q8_0.gguf");
  CHECK(quantized.tensors.at("matrix").made_by(kDequantize));
  save_weights("copied.gguf", quantized);
  const Weights copy = load_weights(context, "copied.gguf");
  CHECK(copy.metadata.at("general.quantization_version") == GgufValue::of_integer(2));
  CHECK(copy.tensors.at("matrix").made_by(kDequantize));
  CHECK(values_of(copy.tensors.at("matrix")) == values_of(quantized.tensors.at("matrix")));

  const Weights every_dtype = load_weights(context, kFixtures / "0.1.0/tensors.gguf");
  for (const DTypeTraits& traits : all_dtypes())
    CHECK(every_dtype.tensors.at(std::string(traits.name)).dtype() == dtype_named(traits.name));
  for (const char* name : {"uint8", "int16", "int64", "bfloat16", "float32", "float64"})
    CHECK(values_of(every_dtype.tensors.at(name)) == Values{0, 51, 102, 153, 204, 255});
  CHECK(values_of(every_dtype.tensors.at("int8")) == Values{0, 51, 102, -103, -52, -1});
  save_weights("copied.gguf", every_dtype);
  const Weights again = load_weights(context, "copied.gguf");
  CHECK(again.metadata == every_dtype.metadata);
  for (const auto& [name, tensor] : every_dtype.tensors) {
    CHECK(again.tensors.at(name).type() == tensor.type());
    CHECK(values_of(again.tensors.at(name)) == values_of(tensor));
  }
}

TEST_CASE("computed tensors are saved, and what GGUF cannot hold leaves the old file") {
  const ContextPtr context = reference_context();
  const Tensor x = leaf_of(context, kParam, {2}, {1, 2});
  save_weights("computed.gguf", {{{"twice", x * 2.0}}, {{"layers", GgufValue::of_integer(3)}}});
  CHECK_THROWS_AS(save_weights("computed.gguf", {{{std::string(64, 'a'), x}}}), ValueError);
  CHECK_THROWS_AS(save_weights("computed.gguf", {{{"deep", reshape(x, {1, 1, 1, 1, 2})}}}), ValueError);
  CHECK_THROWS_AS(save_weights("computed.gguf", {{{"x", x}}, {{"layers", GgufValue::of_integer(-1)}}}), ValueError);
  const Weights weights = load_weights(context, "computed.gguf");
  CHECK(values_of(weights.tensors.at("twice")) == Values{2, 4});
  CHECK(weights.metadata.at("layers").integers.at(0) == 3);
  CHECK_THROWS_AS(load_graph(context, "computed.gguf"), FormatError);
  CHECK_THROWS_AS(load_weights(context, "missing.gguf"), std::filesystem::filesystem_error);
}

TEST_CASE("the C API lists a graph's tensors, and trains on after a save") {
  const GraphHandle graph = loaded_from(contents_of(kRecorded / "classifier.gguf"));
  REQUIRE(gl_count(graph.get(), GL_INPUTS) == 2);
  const gl_tensor_info& points = *gl_info(graph.get(), GL_INPUTS, 0);
  CHECK(std::string(points.name) == "points");
  CHECK(Shape(points.shape, points.shape + points.rank) == Shape{64, 2});
  CHECK((points.dtype == GL_FLOAT32 && points.bytes == 512));
  CHECK(gl_find(graph.get(), "loss") == gl_info(graph.get(), GL_OUTPUTS, 0));
  CHECK(gl_info(graph.get(), GL_OUTPUTS, 1) == nullptr);

  const float first = train_classifier(graph.get(), 1);
  void* data = nullptr;
  size_t bytes = 0;
  REQUIRE(gl_save_memory(graph.get(), &data, &bytes) == GL_OK);
  const std::string file(static_cast<const char*>(data), bytes);
  gl_free_memory(data);
  REQUIRE(gl_save(graph.get(), "step.gguf") == GL_OK);
  CHECK(contents_of("step.gguf") == file);
  const GraphHandle resumed = loaded_from(file);
  for (int step = 0; step < 3; ++step) {
    const float loss = train_classifier(graph.get(), 1);
    CHECK((loss < first && loss == train_classifier(resumed.get(), 1)));
  }
}

TEST_CASE("the C API turns each mistake into a status") {
  const std::string file = contents_of(kRecorded / "classifier.gguf");
  const GraphHandle owner = loaded_from(file);
  gl_graph *graph = owner.get(), *other = graph;
  float before[16], after[16];
  CHECK((gl_run(graph) == GL_ERROR_VALUE && error_says("has no value")));
  CHECK((gl_get(graph, "loss", before, 4) == GL_ERROR_VALUE && error_says("no results")));
  CHECK((gl_get(graph, "bias", before, 60) == GL_ERROR_VALUE && error_says("64 bytes")));
  CHECK((gl_set(graph, "loss", before, 4) == GL_ERROR_VALUE && error_says("no input or leaf")));
  for (const gl_status status : {gl_run(nullptr), gl_set(graph, nullptr, before, 64),
                                 gl_get(graph, "bias", nullptr, 64), gl_get_output(graph, 1, before, 4),
                                 gl_save(graph, nullptr), gl_load_memory(file.data(), file.size(), nullptr, nullptr)}) {
    CHECK(status == GL_ERROR_VALUE);
  }
  CHECK((gl_find(graph, "nothing") == nullptr && gl_count(nullptr, GL_INPUTS) == 0));
  REQUIRE(gl_get(graph, "bias", before, 64) == GL_OK);
  train_classifier(graph, 2);
  CHECK(gl_run(graph) == GL_ERROR_INDEX);
  CHECK((gl_get(graph, "bias", after, 64) == GL_OK && std::memcmp(before, after, 64) == 0));

  CHECK((gl_load("missing.gguf", nullptr, &other) == GL_ERROR_FILE && error_says("missing.gguf") && !other));
  CHECK(gl_save(graph, "missing/step.gguf") == GL_ERROR_FILE);
  CHECK(gl_load_memory(file.data(), file.size() - 1, nullptr, &other) == GL_ERROR_FORMAT);
  CHECK(gl_load_memory(nullptr, 0, nullptr, &other) == GL_ERROR_FORMAT);
  for (const int64_t limit : {100, 4000}) {
    const gl_options options{1, limit};
    CHECK((gl_load_memory(file.data(), file.size(), &options, &other) == GL_ERROR_MEMORY && error_says("limit")));
  }
}

TEST_CASE("the C API knows a quantized weight by its name, and does not write it") {
  const GraphHandle graph = loaded_from(contents_of(kRecorded / "quantized.gguf"));
  uint8_t blocks[2 * 34];
  CHECK(gl_get(graph.get(), "q8_0", blocks, sizeof blocks) == GL_OK);
  CHECK((gl_set(graph.get(), "q8_0", blocks, sizeof blocks) == GL_ERROR_VALUE && error_says("constant")));
}

TEST_CASE("a mutated graph is refused, or runs within its memory") {
  std::map<Outcome, int> counts;
  for (const auto& entry : std::filesystem::directory_iterator(kRecorded)) {
    if (entry.path().extension() != ".gguf") continue;
    CAPTURE(entry.path().filename().string());
    const std::string original = contents_of(entry.path());
    std::minstd_rand random(original.size());
    std::string file = original;
    for (int round = 0; round < 40; ++round) {
      CAPTURE(round);
      if (round % 4 == 0) file = original;
      const std::string changed = with_changed_graph(file, random());
      const Outcome outcome = load_and_run(changed);
      ++counts[outcome];
      if (outcome != Outcome::Refused) file = changed;
      std::string damaged = original;
      damaged[random() % damaged.size()] = static_cast<char>(random());
      load_and_run(damaged);
      CHECK(load_and_run(original.substr(0, random() % original.size())) == Outcome::Refused);
    }
  }
  CHECK(counts[Outcome::Refused] > 30);
  CHECK(counts[Outcome::Ran] > 100);
}

}  // namespace
}  // namespace gradloom::testing
