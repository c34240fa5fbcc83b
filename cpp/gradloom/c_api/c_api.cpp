#include <cstdlib>
#include <cstring>

#include "gradloom/backends/cpu/cpu.h"
#include "gradloom/core/leaves.h"
#include "gradloom/core/system.h"
#include "gradloom/files/saved_graph.h"
#include "gradloom/gradloom_c.h"
#include "gradloom/ops/quantized.h"
#include "gradloom/plan/runner.h"

namespace gradloom::c_api {
namespace {

static_assert(GL_BOOL == int(DType::Bool) && GL_FLOAT32 == int(DType::Float32));

// Not a std::string, as memory may just have run out.
thread_local char last_error[1024];

gl_status failure(gl_status status, std::string_view message) {
  size_t length = std::min(message.size(), sizeof last_error - 1);
  while (length < message.size() && length > 0 && (message[length] & 0xc0) == 0x80) --length;  // Whole characters.
  last_error[message.copy(last_error, length)] = '\0';
  return status;
}

gl_status status_of_exception() noexcept {
  try {
    throw;
  } catch (const FormatError& error) {
    return failure(GL_ERROR_FORMAT, error.what());
  } catch (const ValueError& error) {
    return failure(GL_ERROR_VALUE, error.what());
  } catch (const TypeError& error) {
    return failure(GL_ERROR_VALUE, error.what());
  } catch (const IndexError& error) {
    return failure(GL_ERROR_INDEX, error.what());
  } catch (const MemoryError& error) {
    return failure(GL_ERROR_MEMORY, error.what());
  } catch (const std::bad_alloc&) {
    return failure(GL_ERROR_MEMORY, "out of memory");
  } catch (const std::filesystem::filesystem_error& error) {
    return failure(GL_ERROR_FILE, error.what());
  } catch (const std::exception& error) {
    return failure(GL_ERROR_INTERNAL, error.what());
  } catch (...) {
    return failure(GL_ERROR_INTERNAL, "an unknown exception");
  }
}

template <class Action>
gl_status guarded(Action action) noexcept {
  try {
    action();
    return GL_OK;
  } catch (...) {
    return status_of_exception();
  }
}

template <class Pointee>
Pointee* given(Pointee* pointer, const char* what) {
  if (!pointer) fail(what, " is NULL");
  return pointer;
}

std::filesystem::path path_from(const char* path) {
  const std::string_view bytes = given(path, "the path");
  return std::u8string(bytes.begin(), bytes.end());
}

}  // namespace

struct Entry {
  gl_tensor_info info;
  Tensor tensor;

  Entry(const Tensor& listed, const std::string& name) : tensor(listed) {
    const int64_t bytes = byte_size(tensor.dtype(), tensor.count());
    check_host_can_hold(bytes);
    info = {name.c_str(), tensor.shape().data(), static_cast<size_t>(bytes), static_cast<int32_t>(tensor.rank()),
            static_cast<int32_t>(tensor.dtype())};
  }

  void check_fits(const void* data, size_t bytes) const {
    if (bytes != info.bytes) fail(tensor, " has ", info.bytes, " bytes, not ", bytes);
    if (bytes > 0) given(data, "the data");
  }
};

}  // namespace gradloom::c_api

using namespace gradloom;
using namespace gradloom::c_api;

struct gl_graph {
  explicit gl_graph(const Graph& graph) : nodes(saved_nodes(graph)), runner(Runner::create(graph)) {
    for (const Tensor& node : nodes) {
      // A quantized weight is known by the name of its values.
      const bool stands_for_blocks = node.made_by(kDequantize) && node.input(0).name().empty();
      const Tensor& leaf = stands_for_blocks ? node.input(0) : node;
      if (leaf.op().kind == OpKind::Leaf && !node.name().empty())
        lists[leaf.made_by(kInput) ? GL_INPUTS : GL_LEAVES].emplace_back(leaf, node.name());
    }
    for (const Tensor& output : graph.outputs) lists[GL_OUTPUTS].emplace_back(output, output.name());
  }

  const Entry* find(std::string_view name, gl_list list) const {
    const auto has_name = [&](const Entry& entry) { return entry.info.name == name && !name.empty(); };
    const auto found = std::ranges::find_if(lists[list], has_name);
    if (found == lists[list].end()) return nullptr;
    if (list == GL_LEAVES && std::any_of(found + 1, lists[list].end(), has_name))
      fail("several leaves of the graph are named ", gguf::excerpt(name));
    return &*found;
  }

  const Entry* leaf_named(const char* name) const {
    const Entry* input = find(given(name, "the name"), GL_INPUTS);
    return input ? input : find(name, GL_LEAVES);
  }

  const Entry& tensor_named(const char* name) const {
    const Entry* entry = leaf_named(name);
    if (!entry && !(entry = find(name, GL_OUTPUTS))) fail("the graph has no tensor named ", gguf::excerpt(name));
    return *entry;
  }

  void run() {
    has_results = false;
    while (results.size() < lists[GL_OUTPUTS].size()) {
      const size_t bytes = lists[GL_OUTPUTS][results.size()].info.bytes;
      addresses.resize(lists[GL_OUTPUTS].size());
      results.push_back(runner->graph().context->backend().allocate(bytes));
      addresses[results.size() - 1] = results.back()->data();
    }
    runner->run(addresses);
    has_results = true;
  }

  void read_output(size_t index, void* data, size_t bytes) const {
    if (index >= lists[GL_OUTPUTS].size())
      fail("the graph has ", lists[GL_OUTPUTS].size(), " outputs, so none has the index ", index);
    lists[GL_OUTPUTS][index].check_fits(data, bytes);
    if (!has_results) fail("the graph has no results: it has not finished a run");
    results[index]->read(0, data, bytes);
  }

  Tensors nodes;
  std::shared_ptr<Runner> runner;
  std::vector<Entry> lists[3];
  // From the backend, so that they count against its limit.
  std::vector<std::shared_ptr<Buffer>> results;
  std::vector<void*> addresses;
  bool has_results = false;
};

namespace {

template <class Source>
gl_status load(const gl_options* options, gl_graph** result, Source source) {
  return guarded([&] {
    *given(result, "the place for the graph") = nullptr;
    const gl_options chosen = options ? *options : gl_options{};
    const int64_t limit = chosen.memory_limit ? chosen.memory_limit : os::memory_capacity();
    const ContextPtr context = Context::create(make_cpu_backend({.threads = chosen.threads, .memory_limit = limit}));
    auto graph = std::make_unique<gl_graph>(load_graph(context, source()));
    if (const Plan& plan = graph->runner->plan(); plan.arena_bytes > limit - plan.persistent_bytes)
      fail<MemoryError>("a run needs ", plan.arena_bytes + plan.persistent_bytes, " bytes, and the limit is ", limit);
    *result = graph.release();
  });
}

}  // namespace

const char* gl_error_message(void) { return last_error; }

gl_status gl_load(const char* path, const gl_options* options, gl_graph** graph) {
  return load(options, graph, [&] { return path_from(path); });
}

gl_status gl_load_memory(const void* data, size_t bytes, const gl_options* options, gl_graph** graph) {
  return load(options, graph, [&] {
    return gguf::Bytes(static_cast<const std::byte*>(bytes ? given(data, "the data") : data), bytes);
  });
}

void gl_free(gl_graph* graph) { delete graph; }

size_t gl_count(const gl_graph* graph, gl_list list) {
  return graph && static_cast<size_t>(list) < std::size(graph->lists) ? graph->lists[list].size() : 0;
}

const gl_tensor_info* gl_info(const gl_graph* graph, gl_list list, size_t index) {
  return index < gl_count(graph, list) ? &graph->lists[list][index].info : nullptr;
}

const gl_tensor_info* gl_find(const gl_graph* graph, const char* name) {
  const gl_tensor_info* info = nullptr;
  guarded([&] { info = &given(graph, "the graph")->tensor_named(name).info; });
  return info;
}

gl_status gl_set(gl_graph* graph, const char* name, const void* data, size_t bytes) {
  return guarded([&] {
    const Entry* entry = given(graph, "the graph")->leaf_named(name);
    if (!entry) fail("the graph has no input or leaf named ", gguf::excerpt(name));
    const Tensor& leaf = entry->tensor;
    if (leaf.made_by(kConstant)) fail(gguf::excerpt(name), " is a constant, and cannot be written");
    if (graph->runner->graph().frozen && !leaf.made_by(kInput))
      fail("the graph is frozen, so ", leaf, " cannot change");
    entry->check_fits(data, bytes);
    leaf.storage().write(data);
  });
}

gl_status gl_run(gl_graph* graph) {
  return guarded([&] { given(graph, "the graph")->run(); });
}

gl_status gl_get(gl_graph* graph, const char* name, void* data, size_t bytes) {
  return guarded([&] {
    const Entry& entry = given(graph, "the graph")->tensor_named(name);
    if (!graph->leaf_named(name)) return graph->read_output(&entry - graph->lists[GL_OUTPUTS].data(), data, bytes);
    entry.check_fits(data, bytes);
    entry.tensor.storage().read(data);
  });
}

gl_status gl_get_output(gl_graph* graph, size_t index, void* data, size_t bytes) {
  return guarded([&] { given(graph, "the graph")->read_output(index, data, bytes); });
}

gl_status gl_save(gl_graph* graph, const char* path) {
  return guarded([&] { save_graph(given(graph, "the graph")->runner->graph(), path_from(path)); });
}

gl_status gl_save_memory(gl_graph* graph, void** data, size_t* bytes) {
  return guarded([&] {
    *given(data, "the place for the data") = nullptr;
    *given(bytes, "the place for the size") = 0;
    // Once to measure, so that the file is in memory only once.
    size_t size = 0, done = 0;
    const Graph& saved = given(graph, "the graph")->runner->graph();
    save_graph(saved, [&](const void*, size_t count) { size += count; });
    std::unique_ptr<char, decltype(&gl_free_memory)> file(static_cast<char*>(std::malloc(size)), gl_free_memory);
    if (!file) fail<MemoryError>("cannot allocate ", size, " bytes of memory");
    save_graph(saved, [&](const void* piece, size_t count) {
      std::memcpy(file.get() + std::exchange(done, done + count), piece, count);
    });
    *data = file.release();
    *bytes = size;
  });
}

void gl_free_memory(void* data) { std::free(data); }
