// `burnish bench`
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "base/dtype.h"
#include "base/report.h"
#include "cli/cli.h"

enum { LAYER_RUNS = 9, MOST_RUNS = 1 << 22 };

typedef struct {
  bn_request *request;
  burnish_engine *engine;
  burnish_context *context;
  json_object *report;
} benchmark;

// Of "1..8..32x3", which the library has checked, gives [8, 3].
static void read_typical_shape(const char *sizes, burnish_tensor *tensor) {
  for (tensor->rank = 0; *sizes && tensor->rank < BURNISH_MAX_RANK; tensor->rank++) {
    const char *end = sizes + strcspn(sizes, "x"), *range = strstr(sizes, "..");
    tensor->shape[tensor->rank] = strtoll(range && range < end ? range + 2 : sizes, NULL, 10);
    sizes = end + (*end != 0);
  }
}

// A varying size is that of an input which shares its symbol, else the first plan's typical one, else 1.
static int64_t choose_size(const benchmark *b, const burnish_tensor *inputs, json_object *sizes, const char *symbol) {
  for (int i = 0; i < burnish_engine_input_count(b->engine); i++) {
    const burnish_port *port = burnish_engine_input(b->engine, i);
    for (int axis = 0; inputs[i].dtype && axis < BN_MIN(port->rank, inputs[i].rank); axis++) {
      if (port->symbols[axis] && !strcmp(port->symbols[axis], symbol)) return inputs[i].shape[axis];
    }
  }
  json_object *range = json_object_object_get(sizes, symbol);
  return range ? json_object_get_int64(json_object_array_get_idx(range, 1)) : 1;
}

// Integers are 0, which is valid wherever one is an index.
static void fill(bn_arena *arena, burnish_tensor *tensor) {
  const size_t size = bn_tensor_size(tensor, BURNISH_BAD_INPUT);
  tensor->data = memset(bn_allocate_data(arena, size), tensor->dtype == BURNISH_BOOL, size);
  unsigned short state[3] = {1, 2, 3};
  for (size_t i = 0; bn_is_float(tensor->dtype) && i < size / burnish_dtype_size(tensor->dtype); i++) {
    bn_write_real(tensor->dtype, tensor->data, (int64_t)i, 2 * erand48(state) - 1);
  }
}

static void apply_shapes(const benchmark *b, burnish_tensor *inputs) {
  BN_EACH (shape, b->request->shapes) {
    int i = 0;
    const burnish_port *port;
    while ((port = burnish_engine_input(b->engine, i)) && strcmp(port->name, shape->input) != 0) i++;
    if (!port) bn_fail(BURNISH_BAD_INPUT, "--shapes names '%s', which is not an input of the model", shape->input);
    if (inputs[i].dtype) continue;
    inputs[i].dtype = port->dtype;
    read_typical_shape(shape->sizes, &inputs[i]);
  }
}

static burnish_tensor *make_inputs(const benchmark *b) {
  bn_arena *arena = b->request->arena;
  burnish_tensor *inputs = bn_read_inputs(b->request, b->engine);
  apply_shapes(b, inputs);
  json_object *sizes = NULL;
  json_pointer_get(bn_describe_engine(arena, b->engine), "/plans/0/sizes", &sizes);
  for (int i = 0; i < burnish_engine_input_count(b->engine); i++) {
    const burnish_port *port = burnish_engine_input(b->engine, i);
    if (!inputs[i].dtype) {
      burnish_tensor made = {.dtype = port->dtype, .rank = port->rank};
      for (int axis = 0; axis < port->rank; axis++) {
        const char *symbol = port->symbols[axis] ? port->symbols[axis] : bn_format(arena, "%s.%d", port->name, axis);
        made.shape[axis] = port->shape[axis] >= 0 ? port->shape[axis] : choose_size(b, inputs, sizes, symbol);
      }
      inputs[i] = made;
    }
    if (!inputs[i].data) fill(arena, &inputs[i]);
  }
  return inputs;
}

typedef struct {
  burnish_engine *engine;
  void *data;
} device_block;

static void release_block(void *resource) {
  const device_block *block = resource;
  burnish_engine_release(block->engine, block->data);
}

static void move_to_gpu(const benchmark *b, burnish_tensor *tensor) {
  const size_t size = bn_tensor_size(tensor, BURNISH_BAD_INPUT);
  device_block *block = BN_NEW(b->request->arena, device_block, 1);
  block->engine = b->engine;
  bn_raise(burnish_engine_allocate(b->engine, BN_MAX(size, 1), &block->data));
  bn_defer(b->request->arena, release_block, block);
  bn_raise(burnish_engine_copy(b->engine, block->data, tensor->data, size));
  tensor->data = block->data;
  tensor->memory = BURNISH_CUDA;
}

static json_object *add(json_object *parent, const char *key, json_object *value) {
  if (!value || (key ? json_object_object_add(parent, key, value) : json_object_array_add(parent, value))) {
    json_object_put(value);
    bn_fail(BURNISH_OUT_OF_MEMORY, "out of memory");
  }
  return value;
}

static void add_number(const benchmark *b, json_object *parent, const char *key, double value) {
  add(parent, key, json_object_new_double_s(value, bn_format(b->request->arena, "%.6g", value)));
}

static void bind_inputs(const benchmark *b) {
  bn_arena *arena = b->request->arena;
  burnish_tensor *inputs = make_inputs(b);
  json_object *listed = add(b->report, "inputs", json_object_new_object());
  for (int i = 0; i < burnish_engine_input_count(b->engine); i++) {
    const char *name = burnish_engine_input(b->engine, i)->name;
    if (strcmp(burnish_engine_device(b->engine), "cpu") != 0) move_to_gpu(b, &inputs[i]);
    bn_raise(burnish_context_bind_input(b->context, name, &inputs[i]));
    add(listed, name, json_object_new_string(bn_format_tensor(arena, &inputs[i])));
  }
}

static double time_run(const benchmark *b) {
  const double start = bn_seconds();
  bn_raise(burnish_context_run(b->context, NULL));
  bn_raise(burnish_context_synchronize(b->context));
  return bn_seconds() - start;
}

static int compare_times(const void *a, const void *b) {
  return (*(const double *)a > *(const double *)b) - (*(const double *)a < *(const double *)b);
}

static void measure_latency(const benchmark *b) {
  static const struct {
    const char *name;
    double share;
  } percentiles[] = {{"min", 0}, {"median", 0.5}, {"p90", 0.9}, {"p99", 0.99}, {"max", 1}};
  const bn_request *request = b->request;
  time_run(b);  // may make a plan
  for (double warm = 0; warm < BN_MIN(request->seconds / 10, 0.2);) warm += time_run(b);
  BN_LIST(double) times = {0};
  double total = 0;
  do {
    BN_PUSH(request->arena, times, time_run(b));
    total += times.items[times.count - 1];
  } while (request->runs ? times.count < request->runs : total < request->seconds && times.count < MOST_RUNS);
  qsort(times.items, times.count, sizeof(double), compare_times);
  add(b->report, "runs", json_object_new_int(times.count));
  add_number(b, b->report, "runs_per_second", times.count / total);
  json_object *latency = add(b->report, "latency_ms", json_object_new_object());
  for (int i = 0; i < BN_COUNT(percentiles); i++) {
    add_number(b, latency, percentiles[i].name,
               1e3 * times.items[(int)(percentiles[i].share * (times.count - 1) + 0.5)]);
  }
}

typedef struct {
  const char *name, *tactic;
  double seconds[LAYER_RUNS];
} layer_times;

typedef struct {
  bn_arena *arena;
  BN_LIST(layer_times) layers;
  int run;
  const burnish_layer_time *reported;
  burnish_status failure;
} layer_log;

static void store_layer(void *argument) {
  layer_log *log = argument;
  while (log->layers.count <= log->reported->index) BN_PUSH(log->arena, log->layers, (layer_times){0});
  layer_times *layer = &log->layers.items[log->reported->index];
  layer->seconds[log->run] += log->reported->seconds;
  if (layer->name) return;
  layer->name = bn_format(log->arena, "%s", log->reported->name);
  layer->tactic = bn_format(log->arena, "%s", log->reported->tactic);
}

// A failure must not unwind through the library.
static void record_layer(void *user, const burnish_layer_time *reported) {
  layer_log *log = user;
  log->reported = reported;
  if (!log->failure) log->failure = bn_try(store_layer, log);
}

static void measure_layers(const benchmark *b) {
  layer_log log = {.arena = b->request->arena};
  burnish_context_set_profiler(b->context, record_layer, &log);
  for (; log.run < LAYER_RUNS && !log.failure; log.run++) time_run(b);
  burnish_context_set_profiler(b->context, NULL, NULL);
  bn_raise(log.failure);
  json_object *rows = add(b->report, "layers", json_object_new_array());
  BN_EACH (layer, log.layers) {
    if (!layer->name) continue;
    qsort(layer->seconds, LAYER_RUNS, sizeof(double), compare_times);
    json_object *row = add(rows, NULL, json_object_new_object());
    add(row, "name", json_object_new_string(layer->name));
    add(row, "tactic", json_object_new_string(layer->tactic));
    add_number(b, row, "ms", 1e3 * layer->seconds[LAYER_RUNS / 2]);
  }
}

static void print_report(bn_arena *arena, json_object *report) {
  printf("Device      %s\n", bn_json_text(arena, report, "device"));
  json_object_object_foreach(json_object_object_get(report, "inputs"), name, type) {
    printf("Input       %s: %s\n", bn_printable(arena, name), json_object_get_string(type));
  }
  printf("Latency, ms");
  json_object_object_foreach(json_object_object_get(report, "latency_ms"), percentile, time) {
    printf(" %s %.4g ", percentile, json_object_get_double(time));
  }
  printf("\nThroughput  %.1f runs a second, over %.0f runs\n", bn_json_number(report, "runs_per_second"),
         bn_json_number(report, "runs"));
  json_object *layers = json_object_object_get(report, "layers");
  if (!layers) return;
  const int width = bn_json_width(layers, "tactic");
  printf("\n%10s  %-*s  layer\n", "ms", width, "tactic");
  for (size_t i = 0; i < json_object_array_length(layers); i++) {
    json_object *layer = json_object_array_get_idx(layers, i);
    printf("%10.4f  %-*s  %s\n", bn_json_number(layer, "ms"), width, bn_json_text(arena, layer, "tactic"),
           bn_json_text(arena, layer, "name"));
  }
}

void bn_bench_command(bn_request *request) {
  benchmark b = {request, bn_open_engine(request)};
  b.context = bn_open_context(request->arena, b.engine);
  b.report = bn_own_json(request->arena, json_object_new_object());
  add(b.report, "device", json_object_new_string(burnish_engine_device(b.engine)));
  bind_inputs(&b);
  measure_latency(&b);
  if (request->layers) measure_layers(&b);
  if (request->json) {
    bn_print_json(b.report);
  } else {
    print_report(request->arena, b.report);
  }
}
