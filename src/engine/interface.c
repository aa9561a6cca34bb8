#include "engine/interface.h"

#include <inttypes.h>
#include <string.h>

static const bn_range no_range = {-1, -1, -1};

static void adopt_ranks(bn_arena *arena, bn_interface *interface, const burnish_options *options) {
  BN_EACH (shape, options->shapes) {
    bn_input_port *input = bn_find_name(&interface->input_names, shape->input);
    if (!input) {
      bn_text names = {.arena = arena};
      for (int i = 0; i < interface->input_count; i++)
        bn_append(&names, "%s'%s'", i ? ", " : "", interface->inputs[i].port.name);
      bn_fail(BURNISH_BAD_OPTION, "a shape is given for '%s', but the model's inputs are: %s", shape->input,
              names.chars ? names.chars : "none");
    }
    for (int axis = 0; input->port.rank < 0 && axis < shape->rank; axis++) input->port.shape[axis] = -1;
    if (input->port.rank < 0) input->port.rank = shape->rank;
    if (input->port.rank != shape->rank) {
      bn_fail(BURNISH_BAD_OPTION, "input '%s' has %d axes, but the shape %s has %d", shape->input, input->port.rank,
              shape->text, shape->rank);
    }
    interface->profile_count = BN_MAX(interface->profile_count, shape->profile + 1);
  }
}

static void number_symbols(bn_arena *arena, bn_interface *interface) {
  interface->symbol_names = BN_NEW(arena, const char *, interface->input_count *BN_MAX_RANK);
  bn_table by_name = {.arena = arena};
  for (bn_input_port *input = interface->inputs; input < interface->inputs + interface->input_count; input++) {
    const burnish_port *port = &input->port;
    if (port->rank < 0)
      bn_fail(BURNISH_BAD_MODEL, "input '%s' has no shape in the model: give it one with the shapes option",
              port->name);
    for (int axis = 0; axis < port->rank; axis++) {
      const char *name = port->symbols[axis];
      const int *known = port->shape[axis] < 0 && name ? bn_find_name(&by_name, name) : NULL;
      input->symbols[axis] = port->shape[axis] >= 0 ? -1 : known ? *known : interface->symbol_count;
      if (input->symbols[axis] != interface->symbol_count) continue;
      if (name) bn_insert_name(&by_name, name, &input->symbols[axis]);
      interface->symbol_names[interface->symbol_count++] = name ? name : bn_format(arena, "%s.%d", port->name, axis);
    }
  }
}

static void apply_shape(bn_interface *interface, const bn_shape_option *shape) {
  const bn_input_port *input = bn_find_name(&interface->input_names, shape->input);
  for (int axis = 0; axis < shape->rank; axis++) {
    const int symbol = input->symbols[axis];
    const bn_range *given = &shape->axes[axis];
    if (symbol < 0) {
      if (given->min == input->port.shape[axis] && given->max == given->min) continue;
      bn_fail(BURNISH_BAD_OPTION, "the model fixes axis %d of input '%s' at %" PRId64 ", which the shape %s does not",
              axis, shape->input, input->port.shape[axis], shape->text);
    }
    bn_range *range = &interface->profiles[shape->profile][symbol];
    if (range->min >= 0 && memcmp(range, given, sizeof *range) != 0) {
      bn_fail(BURNISH_BAD_OPTION,
              "the size '%s' is given two different ranges, the second in the shape %s of input '%s'",
              interface->symbol_names[symbol], shape->text, shape->input);
    }
    *range = *given;
  }
}

bn_interface *bn_make_interface(bn_arena *arena, const bn_model *model, const burnish_options *options) {
  bn_interface *interface = BN_NEW(arena, bn_interface, 1);
  *interface = (bn_interface){model->inputs.count, .profile_count = 1,
                              .inputs = BN_NEW(arena, bn_input_port, model->inputs.count), .input_names.arena = arena,
                              .output_names.arena = arena};
  for (int i = 0; i < model->inputs.count; i++) {
    interface->inputs[i].port = model->inputs.items[i];
    bn_insert_name(&interface->input_names, model->inputs.items[i].name, &interface->inputs[i]);
  }
  adopt_ranks(arena, interface, options);
  number_symbols(arena, interface);
  interface->profiles = BN_NEW(arena, bn_range *, interface->profile_count);
  for (int profile = 0; profile < interface->profile_count; profile++) {
    interface->profiles[profile] = BN_NEW(arena, bn_range, interface->symbol_count);
    for (int symbol = 0; symbol < interface->symbol_count; symbol++) interface->profiles[profile][symbol] = no_range;
  }
  BN_EACH (shape, options->shapes) apply_shape(interface, shape);
  return interface;
}

void bn_lower_for(bn_graph *graph, const bn_model *model, const bn_interface *interface, const bn_range *ranges,
                  const int *aliases) {
  for (int symbol = 0; symbol < interface->symbol_count; symbol++) {
    const bn_range *range = &ranges[symbol];
    bn_dim_symbol(&graph->dims, interface->symbol_names[symbol], range->min, range->typical, range->max, 0);
  }
  bn_dim *sizes = bn_duplicate(graph->arena, graph->dims.symbols.items, interface->symbol_count * sizeof(bn_dim));
  for (int symbol = 0; aliases && symbol < interface->symbol_count; symbol++) {
    bn_claim_equal(sizes[symbol], sizes[aliases[symbol]]);
    sizes[symbol] = sizes[aliases[symbol]];
  }
  for (const bn_input_port *input = interface->inputs; input < interface->inputs + interface->input_count; input++) {
    bn_dim dims[BN_MAX_RANK];
    for (int axis = 0; axis < input->port.rank; axis++) {
      dims[axis] = input->symbols[axis] < 0 ? bn_int(graph, input->port.shape[axis]) : sizes[input->symbols[axis]];
    }
    graph->dims.origin = input->port.name;
    bn_input(graph, input->port.dtype, input->port.rank, dims);
  }
  bn_lower(model, graph);
}

static const char *format_port(bn_arena *arena, const burnish_port *port) {
  bn_text text = {.arena = arena};
  bn_append(&text, "[");
  for (int axis = 0; axis < port->rank; axis++) {
    if (axis) bn_append(&text, ", ");
    if (port->shape[axis] >= 0) {
      bn_append(&text, "%" PRId64, port->shape[axis]);
    } else {
      bn_append(&text, "%s", port->symbols[axis] ? port->symbols[axis] : "?");
    }
  }
  bn_append(&text, "]");
  return text.chars;
}

typedef struct {
  const burnish_port *port;
  const burnish_tensor *tensor;
} mismatch;

static void report_shape(bn_arena *arena, void *argument) {
  const mismatch *m = argument;
  bn_fail(BURNISH_BAD_INPUT, "expected the shape %s, got %s", format_port(arena, m->port),
          bn_format_shape(arena, m->tensor->rank, m->tensor->shape));
}

size_t bn_check_input(const bn_input_port *input, const burnish_tensor *tensor) {
  const burnish_port *port = &input->port;
  const size_t size = bn_tensor_size(tensor, BURNISH_BAD_INPUT);
  if (tensor->dtype != port->dtype) {
    bn_fail(BURNISH_BAD_INPUT, "expected the type %s, got %s", burnish_dtype_name(port->dtype),
            burnish_dtype_name(tensor->dtype));
  }
  bool fits = tensor->rank == port->rank;
  for (int axis = 0; fits && axis < port->rank; axis++)
    fits = port->shape[axis] < 0 || port->shape[axis] == tensor->shape[axis];
  if (!fits) bn_raise(bn_try_with_arena(report_shape, &(mismatch){port, tensor}));
  if (size && !tensor->data) bn_fail(BURNISH_BAD_INPUT, "its data is NULL");
  return size;
}

// The first input, and its axis, that has the symbol.
static const bn_input_port *first_with(const bn_interface *interface, int symbol, int *axis) {
  for (const bn_input_port *input = interface->inputs;; input++) {
    for (*axis = 0; *axis < input->port.rank; ++*axis) {
      if (input->symbols[*axis] == symbol) return input;
    }
  }
}

void bn_read_symbols(const bn_interface *interface, const burnish_tensor *inputs, int64_t *symbols) {
  for (int symbol = 0; symbol < interface->symbol_count; symbol++) symbols[symbol] = -1;
  for (int i = 0; i < interface->input_count; i++) {
    const bn_input_port *input = &interface->inputs[i];
    if (!inputs[i].dtype) bn_fail(BURNISH_BAD_INPUT, "input '%s' is missing", input->port.name);
    for (int axis = 0; axis < input->port.rank; axis++) {
      const int symbol = input->symbols[axis];
      if (symbol < 0) continue;
      if (symbols[symbol] < 0) symbols[symbol] = inputs[i].shape[axis];
      if (symbols[symbol] == inputs[i].shape[axis]) continue;
      int first_axis;
      const char *first = first_with(interface, symbol, &first_axis)->port.name;
      bn_fail(BURNISH_BAD_INPUT,
              "the size '%s' is %" PRId64 " on axis %d of input '%s', but %" PRId64 " on axis %d of input '%s'",
              interface->symbol_names[symbol], symbols[symbol], first_axis, first, inputs[i].shape[axis], axis,
              input->port.name);
    }
  }
}

// The first symbol that is outside its range, or -1.
static int first_outside(const bn_interface *interface, const bn_range *ranges, const int64_t *symbols) {
  for (int symbol = 0; symbol < interface->symbol_count; symbol++) {
    if (ranges[symbol].min >= 0 && (symbols[symbol] < ranges[symbol].min || symbols[symbol] > ranges[symbol].max))
      return symbol;
  }
  return -1;
}

int bn_find_profile(const bn_interface *interface, const int64_t *symbols) {
  for (int profile = 0; profile < interface->profile_count; profile++) {
    if (first_outside(interface, interface->profiles[profile], symbols) < 0) return profile;
  }
  int axis;
  const int symbol = first_outside(interface, interface->profiles[0], symbols);
  const char *name = first_with(interface, symbol, &axis)->port.name;
  const bn_range *range = &interface->profiles[0][symbol];
  bn_fail(BURNISH_BAD_INPUT, "input '%s': axis %d is %" PRId64 ", outside the range %" PRId64 "..%" PRId64 " %s", name,
          axis, symbols[symbol], range->min, range->max,
          interface->profile_count > 1 ? "of the first profile, and no other profile holds these shapes"
                                       : "that the engine was built for");
}

const char *bn_format_inputs(bn_arena *arena, const bn_interface *interface, const int64_t *symbols) {
  bn_text text = {.arena = arena};
  bn_append(&text, "%s", "");
  for (int i = 0; i < interface->input_count; i++) {
    burnish_port port = interface->inputs[i].port;
    for (int axis = 0; axis < port.rank; axis++) {
      if (port.shape[axis] < 0) port.shape[axis] = symbols[interface->inputs[i].symbols[axis]];
    }
    bn_append(&text, "%s'%s' %s", i ? ", " : "", port.name, bn_format_shape(arena, port.rank, port.shape));
  }
  return text.chars;
}
