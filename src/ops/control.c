// Branches and loops. A branch that sizes decide is taken while building, and a loop is written out turn by turn.
#include <string.h>

#include "ops/operator.h"

const burnish_subgraph *bn_subgraph_attribute(const bn_call *call, const char *name, int inputs, int outputs) {
  const burnish_subgraph *graph = bn_attribute(call, name, BURNISH_ATTRIBUTE_GRAPH)->graph;
  BN_REQUIRE(graph->input_count == inputs && graph->output_count == outputs,
             "'%s' has %d inputs and %d outputs, but needs %d and %d", name, graph->input_count, graph->output_count,
             inputs, outputs);
  return graph;
}

bn_node *bn_tensor_of(const bn_value *value) {
  BN_REQUIRE(value->kind == BN_TENSOR_VALUE, "an output of its body must be a tensor, but is not");
  return value->tensor;
}

static bn_node *as_condition(bn_node *x) {
  BN_REQUIRE(x->type == BURNISH_BOOL && bn_claim_equal(x->count, bn_int(x->graph, 1)),
             "a condition must be one bool, but is %s", bn_describe(x));
  return bn_reshape(x, 0, NULL);
}

static bool is_known(const bn_node *x) { return x->values && !x->values[0]->segment; }

// For a condition that data decides: both values are computed, and padded or cropped to the shape of the chosen one.
static bn_value choose(bn_node *condition, bn_value a, bn_value b) {
  if (!a.tensor || !b.tensor || a.tensor->rank != b.tensor->rank)
    bn_fail(BURNISH_UNSUPPORTED,
            "where data decides the condition, the results must be tensors of one rank either way");
  bn_graph *graph = condition->graph;
  bn_dim zero = bn_int(graph, 0);
  for (int i = 0; i < a.tensor->rank; i++) {
    bn_dim first = a.tensor->dims[i], second = b.tensor->dims[i];
    if (first == second) continue;
    bn_node *chosen = bn_select(condition, bn_dim_scalar(graph, first), bn_dim_scalar(graph, second));
    int64_t most = BN_MIN(BN_MAX(first->max, second->max), BN_MAX_ELEMENTS);
    bn_dim size = bn_as_dims(chosen, 0, most)[0];
    a.tensor = bn_pad_axis(a.tensor, i, zero, bn_dim_sub(size, first), NULL);
    b.tensor = bn_pad_axis(b.tensor, i, zero, bn_dim_sub(size, second), NULL);
  }
  a.tensor = bn_select(condition, a.tensor, b.tensor);
  return a;
}

static void branch(bn_call *call) {
  int count = call->op->output_count;
  const burnish_subgraph *yes = bn_subgraph_attribute(call, "then_branch", 0, count),
                         *no = bn_subgraph_attribute(call, "else_branch", 0, count);
  bn_node *condition = as_condition(call->in[0]);
  bool known = is_known(condition);
  const bn_value *first = bn_run_subgraph(call, !known || bn_dim_fix(condition->values[0]) ? yes : no, NULL);
  const bn_value *second = known ? NULL : bn_run_subgraph(call, no, NULL);
  for (int i = 0; i < count; i++) call->results[i] = second ? choose(condition, first[i], second[i]) : first[i];
}

// What each turn adds to one output.
typedef BN_LIST(bn_node *) trace;

static void record(const bn_call *call, trace *traces, const bn_value *values, int count) {
  for (int i = 0; i < count; i++) BN_PUSH(call->graph->arena, traces[i], bn_tensor_of(&values[i]));
}

// A loop with no turns still runs its body once while building, to find the shape of a trace's elements.
static bn_node *stack_trace(const trace *t, bn_dim turns) {
  return bn_piece(bn_stack(t->count, t->items, 0), 0, 0, turns);
}

static int64_t most_turns(const bn_call *call) {
  if (!call->in[0]) return INT64_MAX;
  bn_node *limit = bn_scalar_input(call, 0);
  if (!is_known(limit)) bn_fail(BURNISH_UNSUPPORTED, "a number of turns that data decides is not supported");
  return bn_dim_fix(limit->values[0]);
}

// Once data decides the condition, every turn up to the limit is computed, and those after the stop change nothing.
static void loop(bn_call *call) {
  bn_graph *graph = call->graph;
  int carried = BN_MAX(call->op->input_count - 2, 0), traced = call->op->output_count - carried;
  BN_REQUIRE(traced >= 0, "it has fewer outputs than carried values");
  const burnish_subgraph *body = bn_subgraph_attribute(call, "body", 2 + carried, 1 + carried + traced);
  int64_t limit = most_turns(call), turn = 0;
  bn_value *state = call->values;
  trace *traces = BN_NEW(graph->arena, trace, traced);
  bn_node *going = call->in[1] ? as_condition(call->in[1]) : bn_real(graph, BURNISH_BOOL, 1);
  bn_node *done = bn_integer(graph, BURNISH_INT64, 0);
  for (;; turn++) {
    bool known = is_known(going), stops = turn >= limit || (known && !bn_dim_fix(going->values[0]));
    if (stops && (turn || !traced)) break;
    if (!known && limit > BN_MOST_STEPS)
      bn_fail(BURNISH_UNSUPPORTED, "a loop that data stops needs a limit of at most %d turns", BN_MOST_STEPS);
    state[0] = bn_tensor_value(bn_integer(graph, BURNISH_INT64, turn));
    state[1] = bn_tensor_value(bn_real(graph, BURNISH_BOOL, 1));
    const bn_value *next = bn_run_subgraph(call, body, state);
    record(call, traces, next + 1 + carried, traced);
    if (stops) break;
    for (int i = 0; i < carried; i++) state[2 + i] = known ? next[1 + i] : choose(going, next[1 + i], state[2 + i]);
    done = known ? bn_like(done, (double)turn + 1) : bn_add(done, bn_cast(going, BURNISH_INT64));
    bn_node *again = as_condition(bn_tensor_of(next));
    if (call->in[1]) going = known ? again : bn_and(going, again);
  }
  memcpy(call->results, state + 2, carried * sizeof *state);
  for (int i = 0; i < traced; i++) call->out[carried + i] = stack_trace(&traces[i], bn_as_dims(done, 0, turn)[0]);
}

static int64_t list_entry(const bn_call *call, const char *name, int index, int count) {
  bn_ints list = bn_ints_attribute(call, name);
  BN_REQUIRE(!list.at || list.count == count, "attribute '%s' has %d values, but needs %d", name, list.count, count);
  return list.at ? list.at[index] : 0;
}

static void scan(bn_call *call) {
  int64_t given = bn_size_attribute(call, "num_scan_inputs", 1, 1);
  BN_REQUIRE(given <= call->op->input_count, "it has fewer inputs than 'num_scan_inputs'");
  int scanned = (int)given, carried = call->op->input_count - scanned, traced = call->op->output_count - carried;
  BN_REQUIRE(traced >= 0, "it has fewer outputs than state variables");
  const burnish_subgraph *body = bn_subgraph_attribute(call, "body", carried + scanned, carried + traced);
  bn_node **rows = call->in + carried;
  for (int i = 0; i < scanned; i++) {
    BN_REQUIRE(rows[i], "its scan inputs must be tensors");
    rows[i] = bn_move_axis(rows[i], bn_axis(list_entry(call, "scan_input_axes", i, scanned), rows[i]->rank), 0);
    if (list_entry(call, "scan_input_directions", i, scanned)) rows[i] = bn_flip(rows[i], 0);
    bn_require_size(rows[i]->dims[0], rows[0]->dims[0], "the length of a scan input");
  }
  int turns = bn_step_count(rows[0]->dims[0]);
  bn_dim zero = bn_int(call->graph, 0), one = bn_int(call->graph, 1);
  trace *traces = BN_NEW(call->graph->arena, trace, traced);
  for (int turn = 0; turn < BN_MAX(turns, 1); turn++) {
    for (int i = 0; i < scanned; i++)
      call->values[carried + i].tensor = bn_pick(turns ? rows[i] : bn_pad_axis(rows[i], 0, zero, one, NULL), 0, turn);
    const bn_value *next = bn_run_subgraph(call, body, call->values);
    record(call, traces, next + carried, traced);
    if (turns) memcpy(call->values, next, carried * sizeof *next);
  }
  memcpy(call->results, call->values, carried * sizeof(bn_value));
  for (int i = 0; i < traced; i++) {
    bn_node *y = stack_trace(&traces[i], bn_int(call->graph, turns));
    if (list_entry(call, "scan_output_directions", i, traced)) y = bn_flip(y, 0);
    call->out[carried + i] = bn_move_axis(y, 0, bn_axis(list_entry(call, "scan_output_axes", i, traced), y->rank));
  }
}

static void map_sequence(bn_call *call) {
  int inputs = call->op->input_count, outputs = call->op->output_count, length = call->values[0].length;
  const burnish_subgraph *body = bn_subgraph_attribute(call, "body", inputs, outputs);
  bn_value *items = BN_NEW(call->graph->arena, bn_value, inputs);
  trace *traces = BN_NEW(call->graph->arena, trace, outputs);
  for (int turn = 0; turn < length; turn++) {
    for (int i = 0; i < inputs; i++) {
      const bn_value *given = &call->values[i];
      BN_REQUIRE(given->tensor || (given->kind == BN_SEQUENCE_VALUE && given->length == length),
                 "its sequences differ in length");
      items[i] = given->tensor ? *given : bn_tensor_value(given->items[turn]);
    }
    record(call, traces, bn_run_subgraph(call, body, items), outputs);
  }
  for (int i = 0; i < outputs; i++) call->results[i] = bn_sequence_value(length, traces[i].items);
}

const bn_operator bn_control_operators[] = {
    {"If", 1, "cond:bool", BN_MANY, "then_branch! else_branch!", branch},
    {"Loop", 1, "M?:integer cond?:bool v_initial+:value", BN_MANY, "body!", loop},
    {"Scan", 9, "inputs*:value", BN_MANY,
     "body! num_scan_inputs! scan_input_axes scan_input_directions scan_output_axes scan_output_directions", scan},
    {"SequenceMap", 17, "input_sequence:sequence additional_inputs+:value", BN_MANY, "body!", map_sequence},
    {0},
};
