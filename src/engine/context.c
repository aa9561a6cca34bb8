// Binding tensors and running inferences.
#include <inttypes.h>
#include <string.h>

#include "engine/setups.h"

typedef struct {
  void *data;  // NULL while the output stays in the context
  size_t size;
  burnish_memory memory;
} output_binding;

struct burnish_context {
  bn_setups setups;
  burnish_engine *engine;
  bn_backend *backend;
  burnish_tensor *inputs;  // of no type until bound
  output_binding *bound_outputs;
  burnish_tensor *results;  // of the last run, on the engine's device
  // For inputs and outputs that kernels cannot use where they are.
  bn_block *input_blocks, *output_blocks;
  int64_t *symbols;
  bn_setup *first;  // for the bound shapes; NULL when they have changed
  bool has_results, results_are_current;
  bn_shared_plan *last_plan;  // held, because its faults may still come
  void *stream;
  burnish_profile_callback profiler;
  void *profiler_user;
};

// The arguments of whichever call is being made.
typedef struct {
  burnish_context *context;
  const char *name;
  const burnish_tensor *input;
  burnish_tensor *output;
  output_binding place;
  char **json;
} call;

typedef struct {
  burnish_engine *engine;
  bn_arena *arena;
  burnish_context *context;
} creation;

static void create_context(void *argument) {
  creation *c = argument;
  const bn_interface *interface = c->engine->interface;
  bn_backend *backend = c->engine->device.backend;
  bn_require_runnable(c->engine);
  bn_arena *arena = c->arena = bn_arena_create(NULL);
  c->context = BN_NEW(arena, burnish_context, 1);
  *c->context = (burnish_context){
      {c->engine, arena, backend->allocate_flag(backend, arena)},
      c->engine,
      backend,
      .inputs = BN_NEW(arena, burnish_tensor, interface->input_count),
      .bound_outputs = BN_NEW(arena, output_binding, interface->output_count),
      .results = BN_NEW(arena, burnish_tensor, interface->output_count),
      .input_blocks = BN_NEW(arena, bn_block, interface->input_count),
      .output_blocks = BN_NEW(arena, bn_block, interface->output_count),
      .symbols = BN_NEW(arena, int64_t, interface->symbol_count),
  };
}

burnish_status burnish_context_create(burnish_engine *engine, burnish_context **context) {
  creation c = {engine};
  burnish_status status = bn_try(create_context, &c);
  *context = status ? NULL : c.context;
  if (status) bn_arena_free(c.arena);
  if (!status) engine->holders++;
  return status;
}

void burnish_context_free(burnish_context *context) {
  if (!context) return;
  burnish_engine *engine = context->engine;
  bn_shared_plan *last_plan = context->last_plan;
  bn_arena_free(context->setups.arena);
  bn_release_plan(last_plan);
  burnish_engine_free(engine);
}

static void report_unknown_name(bn_arena *arena, void *argument) {
  const call *c = argument;
  const burnish_engine *engine = c->context->engine;
  const burnish_port *(*port_at)(const burnish_engine *, int) = c->input ? burnish_engine_input : burnish_engine_output;
  const char *kind = c->input ? "input" : "output";
  bn_text names = {.arena = arena};
  for (int i = 0; port_at(engine, i); i++) bn_append(&names, "%s'%s'", i ? ", " : "", port_at(engine, i)->name);
  bn_fail(BURNISH_BAD_INPUT, "the engine has no %s named '%s'; its %ss are: %s", kind, c->name, kind,
          names.chars ? names.chars : "none");
}

static int output_index(const call *c) {
  const bn_interface *interface = c->context->engine->interface;
  const burnish_port *port = bn_find_name(&interface->output_names, c->name);
  if (!port) bn_raise(bn_try_with_arena(report_unknown_name, (void *)c));
  return (int)(port - interface->outputs);
}

static void check_memory(const burnish_context *context, burnish_memory memory) {
  if (memory == BURNISH_HOST || memory == context->backend->memory) return;
  bn_fail(BURNISH_BAD_INPUT, "the tensor is not in host memory, and the engine runs on %s",
          context->engine->device_name);
}

static void bind_input(void *argument) {
  const call *c = argument;
  burnish_context *context = c->context;
  const bn_interface *interface = context->engine->interface;
  const bn_input_port *port = bn_find_name(&interface->input_names, c->name);
  bn_check_input(port, c->input);
  check_memory(context, c->input->memory);
  burnish_tensor *bound = &context->inputs[port - interface->inputs];
  if (!bound->dtype || memcmp(bound->shape, c->input->shape, bound->rank * sizeof(int64_t)) != 0) context->first = NULL;
  *bound = *c->input;
  context->results_are_current = false;
}

burnish_status burnish_context_bind_input(burnish_context *context, const char *name, const burnish_tensor *input) {
  call c = {context, name, input};
  if (!bn_find_name(&context->engine->interface->input_names, name)) return bn_try_with_arena(report_unknown_name, &c);
  return bn_status_prefix(bn_try(bind_input, &c), "input '%s'", name);
}

static void bind_output(void *argument) {
  const call *c = argument;
  const int index = output_index(c);
  if (c->place.data) check_memory(c->context, c->place.memory);
  c->context->bound_outputs[index] = c->place;
}

burnish_status burnish_context_bind_output(burnish_context *context, const char *name, void *data, size_t size,
                                           burnish_memory memory) {
  return bn_try(bind_output, &(call){context, name, .place = {data, size, memory}});
}

static bn_setup *first_setup(burnish_context *context) {
  if (!context->first) {
    bn_read_symbols(context->engine->interface, context->inputs, context->symbols);
    context->first = bn_first_setup(&context->setups, context->symbols);
  }
  return context->first;
}

static void describe_result(const burnish_context *context, const bn_setup *setup, int index, burnish_tensor *result) {
  const bn_node *node = setup->shared->plan->schedule->graph->outputs.items[index];
  result->dtype = node->type;
  result->rank = node->rank;
  result->memory = context->backend->memory;
  for (int axis = 0; axis < node->rank; axis++) {
    result->shape[axis] =
        node->dims[axis]->segment > setup->segment ? -1 : bn_dim_evaluate(node->dims[axis], setup->symbols);
  }
}

static void describe_output(void *argument) {
  const call *c = argument;
  burnish_context *context = c->context;
  const int index = output_index(c);
  *c->output = context->results_are_current ? context->results[index] : (burnish_tensor){0};
  if (!context->results_are_current) describe_result(context, first_setup(context), index, c->output);
}

burnish_status burnish_context_output(burnish_context *context, const char *name, burnish_tensor *output) {
  return bn_try(describe_output, &(call){context, name, .output = output});
}

static void report_fault(const burnish_context *context) {
  volatile int32_t *flag = context->setups.fault;
  const int group = *flag - 1;
  if (group < 0) return;
  *flag = 0;
  const bn_schedule *schedule = context->last_plan->plan->schedule;
  bn_fail(BURNISH_BAD_INPUT, "an index is out of range in '%s'",
          group < schedule->groups.count ? schedule->groups.items[group].checker : "an earlier run");
}

static void synchronize(void *argument) {
  burnish_context *context = argument;
  context->backend->synchronize(context->backend, context->stream);
  report_fault(context);
}

burnish_status burnish_context_synchronize(burnish_context *context) { return bn_try(synchronize, context); }

static void check_room(const char *name, const output_binding *place, size_t size) {
  if (size > place->size)
    bn_fail(BURNISH_BAD_INPUT, "output '%s' needs %zu bytes, but is given %zu", name, size, place->size);
}

static void copy_output(void *argument) {
  const call *c = argument;
  burnish_context *context = c->context;
  const burnish_tensor *result = &context->results[output_index(c)];
  if (!context->has_results) bn_fail(BURNISH_BAD_INPUT, "output '%s' has no value: no run has finished", c->name);
  const size_t size = bn_tensor_size(result, BURNISH_INTERNAL);
  check_memory(context, c->place.memory);
  check_room(c->name, &c->place, size);
  if (size && c->place.data != result->data)
    context->backend->copy(context->backend, c->place.data, result->data, size, context->stream);
  if (c->place.memory == BURNISH_HOST) synchronize(context);
}

burnish_status burnish_context_copy_output(burnish_context *context, const char *name, void *data, size_t size,
                                           burnish_memory memory) {
  return bn_try(copy_output, &(call){context, name, .place = {data, size, memory}});
}

static bool is_usable(const burnish_context *context, const void *data, burnish_memory memory, bn_dtype type) {
  const size_t alignment = BN_MAX(context->backend->alignment, burnish_dtype_size(type));
  return data && memory == context->backend->memory && (uintptr_t)data % alignment == 0;
}

// Gives whether host memory is involved, in which case the run has to be waited for.
static bool place_inputs(burnish_context *context, bn_setup *setup) {
  const bn_schedule *schedule = setup->shared->plan->schedule;
  bool on_host = false;
  for (int i = 0; i < context->engine->interface->input_count; i++) {
    const burnish_tensor *input = &context->inputs[i];
    void **address = &setup->addresses[schedule->inputs[i]->index];
    *address = input->data;
    if (is_usable(context, input->data, input->memory, input->dtype)) continue;
    const size_t size = bn_tensor_size(input, BURNISH_INTERNAL);
    *address = bn_reserve(&context->setups, &context->input_blocks[i], size);
    if (size) context->backend->copy(context->backend, *address, input->data, size, context->stream);
    on_host |= size && input->memory == BURNISH_HOST;
  }
  return on_host;
}

static void place_outputs(burnish_context *context, bn_setup *setup) {
  const bn_schedule *schedule = setup->shared->plan->schedule;
  for (int i = 0; i < context->engine->interface->output_count; i++) {
    const bn_buffer *buffer = schedule->outputs[i];
    if (buffer->node->segment != setup->segment) continue;
    const output_binding *bound = &context->bound_outputs[i];
    const size_t size = bn_buffer_size(buffer, setup->symbols);
    if (bound->data) check_room(context->engine->interface->outputs[i].name, bound, size);
    setup->addresses[buffer->index] = is_usable(context, bound->data, bound->memory, buffer->type)
                                          ? bound->data
                                          : bn_reserve(&context->setups, &context->output_blocks[i], size);
  }
}

static bool deliver_outputs(burnish_context *context, const bn_setup *last) {
  bool on_host = false;
  for (int i = 0; i < context->engine->interface->output_count; i++) {
    const output_binding *bound = &context->bound_outputs[i];
    burnish_tensor *result = &context->results[i];
    describe_result(context, last, i, result);
    result->data = last->addresses[last->shared->plan->schedule->outputs[i]->index];
    const size_t size = bound->data && bound->data != result->data ? bn_tensor_size(result, BURNISH_INTERNAL) : 0;
    if (size) context->backend->copy(context->backend, bound->data, result->data, size, context->stream);
    on_host |= size && bound->memory == BURNISH_HOST;
  }
  return on_host;
}

static void launch(burnish_context *context, bn_setup *setup) {
  bn_backend *backend = context->backend;
  const bn_plan *plan = setup->shared->plan;
  const int first = plan->segment_starts[setup->segment], count = plan->segment_starts[setup->segment + 1] - first;
  place_outputs(context, setup);
  if (!setup->recording)
    setup->recording = backend->record(backend, setup->arena, plan->kernels + first, count, &setup->frame);
  backend->launch(setup->recording, &setup->frame, context->stream, context->profiler ? setup->seconds : NULL);
  for (int i = 0; context->profiler && i < count; i++) {
    const bn_step *step = &plan->steps.items[first + i];
    context->profiler(context->profiler_user,
                      &(burnish_layer_time){first + i, bn_step_name(step), step->tactic.name, setup->seconds[i]});
  }
}

static void check_sizes(const bn_graph *graph, int segment, const int64_t *symbols) {
  BN_EACH (readback, graph->readbacks) {
    for (int i = 0; readback->segment == segment && i < readback->node->count->min; i++) {
      const int64_t value = symbols[readback->first_symbol + i];
      if (value >= readback->min && value <= readback->max) continue;
      bn_fail(BURNISH_BAD_INPUT, "the data gives '%s' the value %" PRId64 ", outside %" PRId64 "..%" PRId64,
              readback->origin, value, readback->min, readback->max);
    }
  }
  BN_EACH (claim, graph->dims.claims) {
    if (BN_MAX(claim->left->segment, claim->right->segment) != segment + 1 || bn_claim_holds(claim, symbols)) continue;
    bn_fail(BURNISH_BAD_INPUT, "the sizes that the data gives do not fit '%s': expected %" PRId64 " to be %s%" PRId64,
            claim->origin, bn_dim_evaluate(claim->left, symbols), claim->equal ? "" : "at most ",
            bn_dim_evaluate(claim->right, symbols));
  }
}

// Reads back the sizes that a segment has computed, and moves on to the segment that needs them.
static bn_setup *advance(burnish_context *context, bn_setup *setup) {
  const bn_schedule *schedule = setup->shared->plan->schedule;
  const bn_graph *graph = schedule->graph;
  memcpy(setup->next_symbols, setup->symbols, setup->symbol_count * sizeof(int64_t));
  BN_EACH (readback, graph->readbacks) {
    const size_t size = readback->node->count->min * sizeof(int64_t);
    if (readback->segment != setup->segment || !size) continue;
    context->backend->copy(context->backend, setup->next_symbols + readback->first_symbol,
                           setup->addresses[schedule->readbacks[readback - graph->readbacks.items]->index], size,
                           context->stream);
  }
  synchronize(context);
  check_sizes(graph, setup->segment, setup->next_symbols);
  context->first = NULL;  // which later segments may push out of the cache
  bn_setup *next = bn_next_setup(&context->setups, setup);
  for (int i = 0; i < graph->inputs.count + graph->outputs.count; i++) {
    const bn_buffer *port = i < graph->inputs.count ? schedule->inputs[i] : schedule->outputs[i - graph->inputs.count];
    next->addresses[port->index] = setup->addresses[port->index];
  }
  return next;
}

static void run(void *argument) {
  burnish_context *context = argument;
  context->has_results = context->results_are_current = false;
  report_fault(context);
  bn_setup *setup = first_setup(context);
  if (context->last_plan != setup->shared) {
    bn_release_plan(context->last_plan);
    context->last_plan = setup->shared;
    setup->shared->holders++;
  }
  bool on_host = place_inputs(context, setup);
  launch(context, setup);
  while (setup->segment + 1 < setup->shared->plan->schedule->segment_count) {
    setup = advance(context, setup);
    launch(context, setup);
  }
  on_host |= deliver_outputs(context, setup);
  if (on_host || context->backend->memory == BURNISH_HOST) synchronize(context);
  context->has_results = context->results_are_current = true;
}

burnish_status burnish_context_run(burnish_context *context, void *stream) {
  context->stream = stream;
  return bn_try(run, context);
}

void burnish_context_set_profiler(burnish_context *context, burnish_profile_callback callback, void *user) {
  context->profiler = callback;
  context->profiler_user = user;
}

static void describe_context(bn_arena *arena, void *argument) {
  const call *c = argument;
  json_object *root = bn_json_root(arena, json_object_new_object());
  bn_describe_plan(arena, c->context->engine, first_setup(c->context)->shared, root);
  *c->json = bn_export_json(root);
}

burnish_status burnish_context_describe(burnish_context *context, char **json) {
  *json = NULL;
  return bn_try_with_arena(describe_context, &(call){context, .json = json});
}
