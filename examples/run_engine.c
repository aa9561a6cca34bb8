// Loads an engine with one float32 input, runs it on ones, and prints the start of its first float32 output.
#include <burnish.h>
#include <stdio.h>
#include <stdlib.h>

static void check(burnish_status status) {
  if (!status) return;
  fprintf(stderr, "%s\n", burnish_status_message(status));
  burnish_status_free(status);
  exit(1);
}

// Gives the tensor its own host memory, and returns the number of elements.
static size_t fill_with_ones(burnish_tensor *tensor) {
  size_t count = 1;
  for (int axis = 0; axis < tensor->rank; axis++) count *= tensor->shape[axis];
  float *values = tensor->data = calloc(count + 1, sizeof(float));
  if (!values) exit(1);
  for (size_t i = 0; i < count; i++) values[i] = 1;
  return count;
}

int main(int argc, char **argv) {
  if (argc != 2) {
    fprintf(stderr, "usage: %s MODEL.engine\n", argv[0]);
    return 2;
  }
  burnish_engine *engine;
  burnish_context *context;
  check(burnish_engine_load(argv[1], NULL, &engine));
  check(burnish_context_create(engine, &context));

  const burnish_port *port = burnish_engine_input(engine, 0);
  if (!port) return 1;
  burnish_tensor input = {.dtype = BURNISH_FLOAT32, .rank = port->rank}, output;
  for (int axis = 0; axis < port->rank; axis++) input.shape[axis] = port->shape[axis] < 0 ? 1 : port->shape[axis];
  fill_with_ones(&input);
  check(burnish_context_bind_input(context, port->name, &input));
  check(burnish_context_run(context, NULL));

  const char *name = burnish_engine_output(engine, 0)->name;
  check(burnish_context_output(context, name, &output));
  const size_t count = fill_with_ones(&output);
  check(burnish_context_copy_output(context, name, output.data, count * sizeof(float), BURNISH_HOST));
  for (size_t i = 0; i < count && i < 8; i++) printf("%s[%zu] = %.9g\n", name, i, ((float *)output.data)[i]);

  burnish_context_free(context);
  burnish_engine_free(engine);
  free(input.data);
  free(output.data);
  return 0;
}
