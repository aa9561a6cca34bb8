#include "engine/survey.h"

#include "engine/plan.h"

// Lowering for a size with no range needs some typical value, though little of what it finds depends on that.
enum { NOMINAL_SIZE = 64 };

typedef struct {
  const bn_model *model;
  const bn_interface *interface;
  bn_range unbounded;  // what stands for a missing range
  bn_graph *graph;
} attempt;

static void lower_for_all_profiles(void *argument) {
  const attempt *a = argument;
  bn_range *widest = BN_NEW(a->graph->arena, bn_range, a->interface->symbol_count);
  for (int symbol = 0; symbol < a->interface->symbol_count; symbol++) {
    for (int profile = 0; profile < a->interface->profile_count; profile++) {
      const bn_range *given = &a->interface->profiles[profile][symbol];
      const bn_range range = given->min < 0 ? a->unbounded : *given, so_far = profile ? widest[symbol] : range;
      widest[symbol] = (bn_range){BN_MIN(so_far.min, range.min), so_far.typical, BN_MAX(so_far.max, range.max)};
    }
  }
  bn_lower_for(a->graph, a->model, a->interface, widest, NULL);
}

// Where lowering took a varying size to be one value, a constant in an output's shape may hold for that value alone.
static bool has_fixed_a_size(const bn_graph *graph) {
  BN_EACH (claim, graph->dims.claims) {
    if (claim->equal && bn_dim_is(claim->right, claim->left->typical)) return true;
  }
  return false;
}

static void free_status(void *status) { burnish_status_free(status); }

// A model may take only some sizes, or make formulas too long to follow, and still lower for each shape that it is
// given. One such shape is enough to tell the outputs' types and ranks.
bn_findings bn_survey(bn_arena *arena, const bn_model *model, const bn_interface *interface, bn_backend *folder) {
  static const int64_t guesses[] = {NOMINAL_SIZE, 1, 2, 3};
  attempt a = {
      model, interface, {0, NOMINAL_SIZE, BN_MAX_ELEMENTS}, bn_graph_create(arena, bn_evaluate_constant, folder)};
  burnish_status general = bn_try(lower_for_all_profiles, &a);
  if (!general) return (bn_findings){a.graph, !has_fixed_a_size(a.graph)};
  const burnish_code code = burnish_status_code(general);
  if (!interface->symbol_count ||
      (code != BURNISH_UNSUPPORTED && !(code == BURNISH_BAD_MODEL && has_fixed_a_size(a.graph))))
    bn_raise(general);
  bn_defer(arena, free_status, general);
  for (int i = 0; i < BN_COUNT(guesses); i++) {
    a = (attempt){
        model, interface, {guesses[i], guesses[i], guesses[i]}, bn_graph_create(arena, bn_evaluate_constant, folder)};
    burnish_status status = bn_try(lower_for_all_profiles, &a);
    if (!status) return (bn_findings){a.graph, false};
    burnish_status_free(status);
  }
  bn_fail(code, "%s", burnish_status_message(general));
}

void bn_describe_outputs(bn_arena *arena, bn_interface *interface, const bn_model *model, bn_findings findings) {
  interface->output_count = model->outputs.count;
  interface->outputs = BN_NEW(arena, burnish_port, model->outputs.count);
  for (int i = 0; i < model->outputs.count; i++) {
    const bn_node *node = findings.graph->outputs.items[i];
    burnish_port *port = &interface->outputs[i];
    *port = (burnish_port){model->outputs.items[i], node->type, node->rank};
    for (int axis = 0; axis < node->rank; axis++) {
      const int symbol = bn_dim_as_symbol(node->dims[axis]);
      port->shape[axis] = findings.is_general && bn_dim_is_constant(node->dims[axis]) ? node->dims[axis]->min : -1;
      if (symbol >= 0 && symbol < interface->symbol_count) port->symbols[axis] = interface->symbol_names[symbol];
    }
    bn_insert_name(&interface->output_names, port->name, port);
  }
}
