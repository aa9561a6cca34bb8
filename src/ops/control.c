// Branches and loops. What is known while building is written out, and the rest is left to the run.
#include <string.h>

#include "ir/control.h"
#include "ops/operator.h"

// A loop at run time costs a synchronisation a turn, and one that is written out costs build time.
enum { MOST_WRITTEN_TURNS = 256 };

const burnish_subgraph *bn_subgraph_attribute(const bn_call *call, const char *name, int inputs, int outputs) {
  const burnish_subgraph *graph = bn_attribute(call, name, BURNISH_ATTRIBUTE_GRAPH)->graph;
  BN_REQUIRE(graph->input_count == inputs && graph->output_count == outputs,
             "'%s' has %d inputs and %d outputs, but needs %d and %d", name, graph->input_count, graph->output_count,
             inputs, outputs);
  return graph;
}

bn_node *bn_tensor_of(const bn_value *value) {
  if (value->kind != BN_TENSOR_VALUE)
    bn_fail(BURNISH_UNSUPPORTED, "a value of its body is not a tensor, which it has to be here");
  return value->tensor;
}

static bn_node *as_condition(bn_node *x) {
  BN_REQUIRE(x->type == BURNISH_BOOL && bn_claim_equal(x->count, bn_int(x->graph, 1)),
             "a condition must be one bool, but is %s", bn_describe(x));
  return bn_reshape(x, 0, NULL);
}

static bool is_known(const bn_node *x) { return x->values && !x->values[0]->segment; }

static const bn_value *run_branch(const bn_call *call, bool condition) {
  const char *name = condition ? "then_branch" : "else_branch";
  return bn_run_subgraph(call, bn_subgraph_attribute(call, name, 0, call->op->output_count), NULL);
}

static void build_branch(void *user, bool condition, bn_node **results) {
  bn_call *call = user;
  const bn_value *values = run_branch(call, condition);
  for (int i = 0; i < call->op->output_count; i++) {
    results[i] = bn_tensor_of(&values[i]);
    call->results[i] = values[i];
  }
}

static void branch(bn_call *call) {
  int count = call->op->output_count;
  bn_node *condition = as_condition(call->in[0]), **chosen = BN_NEW(call->graph->arena, bn_node *, count);
  if (is_known(condition)) {
    memcpy(call->results, run_branch(call, bn_dim_fix(condition->values[0])), count * sizeof(bn_value));
    return;
  }
  bn_if(condition, build_branch, call, count, chosen);
  for (int i = 0; i < count; i++) call->results[i].tensor = chosen[i];
}

// What each turn adds to one output.
typedef BN_LIST(bn_node *) trace;

static void record(const bn_call *call, trace *traces, const bn_value *values, int count) {
  for (int i = 0; i < count; i++) BN_PUSH(call->graph->arena, traces[i], bn_tensor_of(&values[i]));
}

// The first two carried values are the condition and the turn's number.
static void counted_turn(void *user, bn_node **carried, bn_node **stacked) {
  const bn_steps *steps = user;
  steps->step(steps->user, carried[1], carried + 2, stacked);
  carried[1] = bn_plus(carried[1], 1);
  carried[0] = bn_less(carried[1], bn_size_like(carried[1], steps->count));
}

void bn_take_steps(bn_graph *graph, const bn_steps *steps, bn_node **carried, bn_node **stacked) {
  int64_t count = steps->count->min;
  if (bn_dim_is_constant(steps->count) && count >= 1 && count <= MOST_WRITTEN_TURNS) {
    trace *traces = BN_NEW(graph->arena, trace, steps->stacked_count);
    for (int turn = 0; turn < count; turn++) {
      steps->step(steps->user, bn_integer(graph, BURNISH_INT64, turn), carried, stacked);
      for (int i = 0; i < steps->stacked_count; i++) BN_PUSH(graph->arena, traces[i], stacked[i]);
    }
    for (int i = 0; i < steps->stacked_count; i++) stacked[i] = bn_stack(traces[i].count, traces[i].items, 0);
    return;
  }
  bn_node **all = BN_NEW(graph->arena, bn_node *, 2 + steps->carried_count);
  all[1] = bn_integer(graph, BURNISH_INT64, 0);
  all[0] = bn_less(all[1], bn_size_like(all[1], steps->count));
  memcpy(all + 2, carried, steps->carried_count * sizeof(bn_node *));
  bn_loop(counted_turn, (void *)steps, 2 + steps->carried_count, all, steps->stacked_count, stacked);
  memcpy(carried, all + 2, steps->carried_count * sizeof(bn_node *));
  for (int i = 0; i < steps->stacked_count; i++) stacked[i] = bn_regroup(stacked[i], 0, 1, 1, &steps->count);
}

// A Loop or a Scan. The call's values become its body's inputs, and its tensors stay the operator's.
typedef struct {
  const bn_call *call;
  const burnish_subgraph *body;
  int carried, traced;
  bn_node *limit;
} looping;

// Runs a Loop's body on call->values, and leaves the next ones there. Gives the values to trace.
static const bn_value *take_turn(const looping *l, bn_node **going, bn_node **turn) {
  bn_value *state = l->call->values;
  bn_node *truth = bn_like(*going, 1);
  state[0] = bn_tensor_value(*turn);
  state[1] = bn_tensor_value(truth);
  const bn_value *next = bn_run_subgraph(l->call, l->body, state);
  memcpy(state + 2, next + 1, l->carried * sizeof *next);
  *turn = bn_plus(*turn, 1);
  *going = l->call->in[1] ? as_condition(bn_tensor_of(next)) : truth;
  if (l->limit) *going = bn_and(*going, bn_less(*turn, l->limit));
  return next + 1 + l->carried;
}

static void build_turn(void *user, bn_node **carried, bn_node **stacked) {
  const looping *l = user;
  bn_value *state = l->call->values + 2;
  for (int i = 0; i < l->carried; i++) state[i].tensor = carried[2 + i];
  const bn_value *traced = take_turn(l, &carried[0], &carried[1]);
  for (int i = 0; i < l->carried; i++) carried[2 + i] = bn_tensor_of(&state[i]);
  for (int i = 0; i < l->traced; i++) stacked[i] = bn_tensor_of(&traced[i]);
}

static void finish_at_run_time(const looping *l, bn_node *going, bn_node *turn, bn_node **stacked) {
  bn_value *state = l->call->values + 2;
  bn_node **carried = BN_NEW(going->graph->arena, bn_node *, 2 + l->carried);
  carried[0] = going;
  carried[1] = turn;
  for (int i = 0; i < l->carried; i++) carried[2 + i] = bn_tensor_of(&state[i]);
  bn_loop(build_turn, (void *)l, 2 + l->carried, carried, l->traced, stacked);
  for (int i = 0; i < l->carried; i++) state[i].tensor = carried[2 + i];
}

// Sequences exist only while building, so a loop that carries one is written out however long it is.
static void loop(bn_call *call) {
  bn_graph *graph = call->graph;
  looping l = {call, .carried = BN_MAX(call->op->input_count - 2, 0)};
  l.traced = call->op->output_count - l.carried;
  BN_REQUIRE(l.traced >= 0, "it has fewer outputs than carried values");
  l.body = bn_subgraph_attribute(call, "body", 2 + l.carried, 1 + l.carried + l.traced);
  l.limit = call->in[0] ? bn_cast(bn_scalar_input(call, 0), BURNISH_INT64) : NULL;
  bn_node *turn = bn_integer(graph, BURNISH_INT64, 0);
  bn_node *going = call->in[1] ? as_condition(call->in[1]) : bn_real(graph, BURNISH_BOOL, 1);
  if (l.limit) going = bn_and(going, bn_less(turn, l.limit));
  bool writes_out = l.limit && l.limit->constant && l.limit->values && l.limit->values[0]->min <= MOST_WRITTEN_TURNS;
  for (int i = 0; i < l.carried; i++) writes_out |= !call->in[2 + i];
  trace *traces = BN_NEW(graph->arena, trace, l.traced);
  while (writes_out && is_known(going) && bn_dim_fix(going->values[0]))
    record(call, traces, take_turn(&l, &going, &turn), l.traced);
  // With no turn at all, only building the body shows the shapes of the traces.
  bool finished = writes_out && is_known(going) && (!l.traced || traces->count);
  bn_node **rest = BN_NEW(graph->arena, bn_node *, l.traced);
  if (!finished) finish_at_run_time(&l, going, turn, rest);
  memcpy(call->results, call->values + 2, l.carried * sizeof(bn_value));
  for (int i = 0; i < l.traced; i++) {
    bn_node *first = traces[i].count ? bn_stack(traces[i].count, traces[i].items, 0) : NULL;
    call->out[l.carried + i] = first && rest[i] ? bn_join(first, rest[i], 0) : first ? first : rest[i];
  }
}

static int64_t list_entry(const bn_call *call, const char *name, int index, int count) {
  bn_ints list = bn_ints_attribute(call, name);
  BN_REQUIRE(!list.at || list.count == count, "attribute '%s' has %d values, but needs %d", name, list.count, count);
  return list.at ? list.at[index] : 0;
}

static void scan_step(void *user, bn_node *turn, bn_node **carried, bn_node **stacked) {
  const looping *l = user;
  const bn_call *call = l->call;
  for (int i = 0; i < call->op->input_count; i++)
    call->values[i].tensor = i < l->carried ? carried[i] : bn_take(call->in[i], turn, 0);
  const bn_value *next = bn_run_subgraph(call, l->body, call->values);
  for (int i = 0; i < l->carried; i++) carried[i] = bn_tensor_of(&next[i]);
  for (int i = 0; i < l->traced; i++) stacked[i] = bn_tensor_of(&next[l->carried + i]);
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
  for (int i = 0; i < carried; i++) call->out[i] = bn_tensor_of(&call->values[i]);
  looping l = {call, body, carried, traced};
  bn_take_steps(call->graph, &(bn_steps){rows[0]->dims[0], scan_step, &l, carried, traced}, call->out,
                call->out + carried);
  for (int i = 0; i < traced; i++) {
    bn_node *y = call->out[carried + i];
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
