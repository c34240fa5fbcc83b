/* Trains the saved classifier of docs/saved-graphs.md to tell whether a point's coordinates have the same sign. */
#include <gradloom/gradloom_c.h>
#include <stdio.h>
#include <stdlib.h>

enum { BATCH = 64, STEPS = 300 };

static void check(gl_status status) {
  if (status == GL_OK) return;
  fprintf(stderr, "train: %s\n", gl_error_message());
  exit(1);
}

int main(int argc, char** argv) {
  if (argc != 3) {
    fprintf(stderr, "usage: train STEP.gguf TRAINED.gguf\n");
    return 2;
  }
  gl_graph* graph;
  check(gl_load(argv[1], NULL, &graph));
  for (size_t i = 0; i < gl_count(graph, GL_INPUTS); ++i) {
    const gl_tensor_info* input = gl_info(graph, GL_INPUTS, i);
    printf("input %s: %zu bytes\n", input->name, input->bytes);
  }
  float points[BATCH][2], loss = 0;
  int64_t labels[BATCH];
  for (int step = 1; step <= STEPS; ++step) {
    for (int i = 0; i < BATCH; ++i) {
      for (int axis = 0; axis < 2; ++axis) points[i][axis] = (float)(rand() % 4001 - 2000) / 1000;
      labels[i] = points[i][0] * points[i][1] > 0;
    }
    check(gl_set(graph, "points", points, sizeof points));
    check(gl_set(graph, "labels", labels, sizeof labels));
    check(gl_run(graph));
    check(gl_get(graph, "loss", &loss, sizeof loss));
    if (step % 100 == 0) printf("step %d: loss %.3f\n", step, loss);
  }
  check(gl_save(graph, argv[2]));
  gl_free(graph);
  return loss < 0.2 ? 0 : 1;
}
