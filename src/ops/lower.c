// Walks a model's operators in an order that respects their inputs, and has each composed from primitives.
#include "ops/operator.h"

// The longest list of inputs or outputs that a row spells out.
#define LONGEST_SIGNATURE 16

typedef enum { UNNEEDED, NEEDED, OPEN, DONE } progress;

typedef struct {
  const burnish_operator *op;
  const bn_operator *row;
  progress progress;
  int next_input;
} step;

typedef struct {
  step *maker;
  const bn_named_weight *weight;
  bn_node *node;
} slot;

typedef struct {
  const bn_model *model;
  bn_graph *graph;
  bn_table slots;
  step *steps;
  step **stack;
  step *current;
} lowering;

static void define(lowering *l, const char *name, slot value) {
  if (bn_find_name(&l->slots, name)) BN_INVALID("the value '%s' is defined twice", name);
  bn_insert_name(&l->slots, name, bn_duplicate(l->graph->arena, &value, sizeof value));
}

static void define_all(lowering *l) {
  const bn_model *model = l->model;
  for (int i = 0; i < model->inputs.count; i++)
    define(l, model->inputs.items[i].name, (slot){.node = l->graph->inputs.items[i]});
  BN_EACH (weight, model->weights) define(l, weight->name, (slot){.weight = weight});
  for (int i = 0; i < model->operators.count; i++) {
    const burnish_operator *op = &model->operators.items[i];
    l->steps[i].op = op;
    for (int j = 0; j < op->output_count; j++)
      if (*op->outputs[j]) define(l, op->outputs[j], (slot){.maker = &l->steps[i]});
  }
}

static void need(lowering *l, const char *name, int *depth) {
  const slot *value = bn_find_name(&l->slots, name);
  if (!value || !value->maker || value->maker->progress != UNNEEDED) return;
  value->maker->progress = NEEDED;
  l->stack[(*depth)++] = value->maker;
}

static void mark_needed(lowering *l) {
  int depth = 0;
  BN_EACH (name, l->model->outputs) need(l, *name, &depth);
  while (depth) {
    const burnish_operator *op = l->stack[--depth]->op;
    for (int i = 0; i < op->input_count; i++) need(l, op->inputs[i], &depth);
  }
}

static void find_rows(lowering *l) {
  bn_table reported = {.arena = l->graph->arena};
  bn_text list = {.arena = l->graph->arena};
  for (step *s = l->steps; s < l->steps + l->model->operators.count; s++) {
    if (s->progress == UNNEEDED) continue;
    const burnish_operator *op = s->op;
    s->row = bn_find_operator(op->type, op->version);
    if (s->row || bn_find_name(&reported, op->type)) continue;
    bn_insert_name(&reported, op->type, op);
    bn_append(&list, "%s%s", list.length ? ", " : "", op->type);
    if (bn_find_operator(op->type, BN_NEWEST_OPSET)) bn_append(&list, " in operator set %d", op->version);
    bn_append(&list, " (node '%s')", op->name);
  }
  if (list.length)
    bn_fail(BURNISH_UNSUPPORTED, "unsupported operator%s: %s", reported.count > 1 ? "s" : "", list.chars);
}

// Lists the needed steps so that each follows its inputs, keeping the model's order where it can.
static step **sort_steps(lowering *l) {
  step **order = BN_NEW(l->graph->arena, step *, l->model->operators.count + 1), **last = order;
  for (step *root = l->steps; root < l->steps + l->model->operators.count; root++) {
    int depth = 0;
    if (root->progress == NEEDED) l->stack[depth++] = root;
    while (depth) {
      step *s = l->stack[depth - 1];
      s->progress = OPEN;
      if (s->next_input == s->op->input_count) {
        s->progress = DONE;
        *last++ = l->stack[--depth];
        continue;
      }
      const char *name = s->op->inputs[s->next_input++];
      if (!*name) continue;
      const slot *value = bn_find_name(&l->slots, name);
      BN_REQUIRE(value, "node '%s' (%s): nothing defines its input '%s'", s->op->name, s->op->type, name);
      if (value->maker && value->maker->progress == OPEN)
        BN_INVALID("node '%s' (%s): its input '%s' is part of a cycle", s->op->name, s->op->type, name);
      if (value->maker && value->maker->progress == NEEDED) l->stack[depth++] = value->maker;
    }
  }
  return order;
}

static bn_node *node_named(lowering *l, const char *name) {
  slot *value = bn_find_name(&l->slots, name);
  if (!value->node && value->weight)
    value->node = bn_cast(bn_weight(l->graph, value->weight->name, &value->weight->tensor), value->weight->declared);
  if (!value->node)
    bn_fail(BURNISH_UNSUPPORTED, "the output '%s' of node '%s' (%s) is not supported", name, value->maker->op->name,
            value->maker->op->type);
  return value->node;
}

static void lower_current(void *argument) {
  lowering *l = argument;
  const burnish_operator *op = l->current->op;
  bn_call call = {.graph = l->graph, .op = op, .row = l->current->row};
  call.in = BN_NEW(l->graph->arena, bn_node *, BN_MAX(op->input_count, LONGEST_SIGNATURE));
  call.out = BN_NEW(l->graph->arena, bn_node *, BN_MAX(op->output_count, LONGEST_SIGNATURE));
  for (int i = 0; i < op->input_count; i++)
    if (*op->inputs[i]) call.in[i] = node_named(l, op->inputs[i]);
  bn_compose(&call);
  for (int i = 0; i < op->output_count; i++)
    if (*op->outputs[i]) ((slot *)bn_find_name(&l->slots, op->outputs[i]))->node = call.out[i];
}

void bn_lower(const bn_model *model, bn_graph *graph) {
  lowering l = {.model = model, .graph = graph, .slots.arena = graph->arena};
  l.steps = BN_NEW(graph->arena, step, model->operators.count + 1);
  l.stack = BN_NEW(graph->arena, step *, model->operators.count + 1);
  define_all(&l);
  mark_needed(&l);
  find_rows(&l);
  BN_EACH (name, model->outputs) BN_REQUIRE(bn_find_name(&l.slots, *name), "nothing defines the output '%s'", *name);
  for (step **s = sort_steps(&l); *s; s++) {
    const burnish_operator *op = (*s)->op;
    l.current = *s;
    graph->dims.origin = op->name;
    bn_raise(bn_status_prefix(bn_try(lower_current, &l), "node '%s' (%s)", op->name, op->type));
  }
  graph->dims.origin = "";
  BN_EACH (name, model->outputs) BN_PUSH(graph->arena, graph->outputs, node_named(&l, *name));
}
