#include "passes/rewrite.h"

static bn_node *inheriting(bn_node *heir, const bn_node *node) {
  if (heir != node) heir->uses += node->uses;
  return heir;
}

void bn_rewrite(bn_graph *graph, bn_rule rule, void *user) {
  const bn_nodes live = bn_live_nodes(graph);
  bn_node **rewritten = BN_NEW(graph->arena, bn_node *, graph->nodes.count);
  bn_nodes inputs = {0};
  BN_EACH (each, live) {
    bn_node *old = *each;
    inputs.count = 0;
    for (int i = 0; i < old->input_count; i++) BN_PUSH(graph->arena, inputs, rewritten[old->inputs[i]->id]);
    graph->dims.origin = old->origin;
    graph->dims.floor = old->segment;
    bn_node *node = inheriting(bn_rebuild(old, inputs.items), old), *replacement = rule(node, old, user);
    rewritten[old->id] = replacement ? inheriting(replacement, node) : node;
  }
  graph->dims.floor = 0;
  BN_EACH (output, graph->outputs) *output = rewritten[(*output)->id];
  BN_EACH (handover, graph->handovers) handover->node = rewritten[handover->node->id];
}

bn_node *bn_base_of(bn_node *node) {
  while (bn_is_relayout(node)) node = node->inputs[0];
  return node;
}

bn_node *bn_apply_like(const bn_node *node, bn_node *const *inputs) {
  return node->kind == BN_CAST ? bn_cast(inputs[0], node->type) : bn_map(node->with.function, inputs);
}

bn_node *bn_number(const bn_node *like, double value) { return bn_real(like->graph, like->type, value); }

bn_node *bn_beside_number(const bn_node *node, double *value) {
  if (bn_is_uniform(node->inputs[1], value)) return node->inputs[0];
  return bn_is_uniform(node->inputs[0], value) ? node->inputs[1] : NULL;
}
