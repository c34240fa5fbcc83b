/* The C API: loads a saved graph, runs or trains it, and saves it again.
 *
 * No exception leaves a function. One that can fail returns a status, and gl_error_message() then says why. All data
 * is row-major and in the tensor's own dtype. One thread at a time may use a graph. */
#ifndef GRADLOOM_C_H
#define GRADLOOM_C_H

#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

typedef struct gl_graph gl_graph;

typedef enum gl_status {
  GL_OK = 0,
  GL_ERROR_VALUE = 1,   /* A wrong argument, or an input that has no value yet. */
  GL_ERROR_FORMAT = 2,  /* The file is damaged, is no saved graph, or needs a newer gradloom. */
  GL_ERROR_FILE = 3,    /* The system could not read or write the file. */
  GL_ERROR_MEMORY = 4,  /* More than memory_limit, or than there is. */
  GL_ERROR_INDEX = 5,   /* A run met an index or a label that is out of range, and changed nothing. */
  GL_ERROR_INTERNAL = 6 /* A fault in gradloom. */
} gl_status;

typedef enum gl_dtype {
  GL_BOOL = 0,
  GL_UINT8 = 1, /* Also the blocks of a quantized weight. */
  GL_INT32 = 2,
  GL_INT64 = 3,
  GL_FLOAT16 = 4,
  GL_BFLOAT16 = 5,
  GL_FLOAT32 = 6
} gl_dtype;

typedef enum gl_list {
  GL_INPUTS = 0,  /* To be set before a run. */
  GL_OUTPUTS = 1, /* In the graph's order. */
  GL_LEAVES = 2   /* The parameters, state and constants that have names. */
} gl_list;

/* Zero asks for each default. */
typedef struct gl_options {
  int32_t threads;      /* By default, the cores that the process may use. */
  int64_t memory_limit; /* In bytes, for the graph's tensors and its runs. By default, the machine's memory. */
} gl_options;

/* Its pointers last as long as the graph. */
typedef struct gl_tensor_info {
  const char* name; /* UTF-8. Empty for an output that has none. */
  const int64_t* shape;
  size_t bytes;
  int32_t rank;
  int32_t dtype; /* A gl_dtype. */
} gl_tensor_info;

/* Of this thread's last failure. It lasts until the next one. */
const char* gl_error_message(void);

/* `options` may be NULL. On failure *graph is NULL. */
gl_status gl_load(const char* path, const gl_options* options, gl_graph** graph);
/* The data is copied. */
gl_status gl_load_memory(const void* data, size_t bytes, const gl_options* options, gl_graph** graph);
/* Takes NULL too. */
void gl_free(gl_graph* graph);

size_t gl_count(const gl_graph* graph, gl_list list);
/* NULL if the index is past the list's end. */
const gl_tensor_info* gl_info(const gl_graph* graph, gl_list list, size_t index);
/* The tensor that gl_get would read, or NULL. */
const gl_tensor_info* gl_find(const gl_graph* graph, const char* name);

/* Writes an input, a parameter or state. `bytes` must be the tensor's size, here and below. */
gl_status gl_set(gl_graph* graph, const char* name, const void* data, size_t bytes);
/* Computes the outputs. A training graph also takes one step. */
gl_status gl_run(gl_graph* graph);
/* Reads an input or a leaf or, if none has that name, an output of the last run. */
gl_status gl_get(gl_graph* graph, const char* name, void* data, size_t bytes);
gl_status gl_get_output(gl_graph* graph, size_t index, void* data, size_t bytes);

/* Saves the graph with the values that its leaves have now. A file is replaced whole or not at all. */
gl_status gl_save(gl_graph* graph, const char* path);
/* The caller gives *data back to gl_free_memory. */
gl_status gl_save_memory(gl_graph* graph, void** data, size_t* bytes);
void gl_free_memory(void* data);

#ifdef __cplusplus
}
#endif

#endif
