// Sequences and optionals. They exist only while building: a sequence is a list of nodes.
#include <string.h>

#include "ops/operator.h"

static bn_node **new_items(const bn_call *call, int count) {
  bn_step_count(bn_int(call->graph, count));
  return BN_NEW(call->graph->arena, bn_node *, count);
}

static void construct(bn_call *call) {
  int count = call->op->input_count;
  call->results[0] = bn_sequence_value(count, memcpy(new_items(call, count), call->in, count * sizeof(bn_node *)));
}

// Counts from the end if negative. `last` is the highest allowed, and the default.
static int position(const bn_call *call, int input, int last) {
  int length = call->values[0].length;
  int64_t at = bn_constant_int(call, input, last);
  BN_REQUIRE(at >= -length && at <= last && last >= 0, "position %lld is outside a sequence of %d", (long long)at,
             length);
  return (int)(at < 0 ? at + length : at);
}

static void element_at(bn_call *call) {
  const bn_value *list = &call->values[0];
  if (list->length && !call->in[1]->values)
    call->out[0] = bn_take(bn_stack(list->length, list->items, 0), bn_scalar_input(call, 1), 0);
  else
    call->out[0] = list->items[position(call, 1, list->length - 1)];
}

static void insert(bn_call *call) {
  const bn_value *list = &call->values[0];
  int at = position(call, 2, list->length);
  bn_node **items = new_items(call, list->length + 1);
  for (int i = 0; i <= list->length; i++) items[i] = i == at ? call->in[1] : list->items[i - (i > at)];
  call->results[0] = bn_sequence_value(list->length + 1, items);
}

static void erase(bn_call *call) {
  const bn_value *list = &call->values[0];
  int at = position(call, 1, list->length - 1);
  bn_node **items = new_items(call, list->length - 1);
  for (int i = 0; i < list->length - 1; i++) items[i] = list->items[i + (i >= at)];
  call->results[0] = bn_sequence_value(list->length - 1, items);
}

static void length(bn_call *call) { call->out[0] = bn_integer(call->graph, BURNISH_INT64, call->values[0].length); }

static void concatenate(bn_call *call) {
  const bn_value *list = &call->values[0];
  BN_REQUIRE(list->length, "the sequence is empty");
  bool stacks = bn_flag_attribute(call, "new_axis", false);
  int axis = bn_axis_attribute(call, 0, list->items[0]->rank + stacks);
  call->out[0] = stacks ? bn_stack(list->length, list->items, axis) : bn_concat(list->length, list->items, axis);
}

static void split(bn_call *call) {
  bn_node *x = call->in[0], *given = call->in[1];
  int axis = bn_axis_attribute(call, 0, x->rank);
  bn_sizes sizes = given && given->rank ? bn_size_list(call, 1, NULL, 0) : (bn_sizes){0};
  int64_t each = given && !sizes.at ? bn_constant_int(call, 1, 1) : 1;
  BN_REQUIRE(each > 0 && each <= BN_MAX_ELEMENTS, "a part cannot have the size %lld", (long long)each);
  int count = sizes.at ? sizes.count : bn_step_count(bn_dim_ceil_div(x->dims[axis], each));
  bn_node **items = new_items(call, count);
  bn_cut(x, axis, count, sizes.at, bn_int(call->graph, each), items);
  for (int i = 0; i < count && !given && !bn_flag_attribute(call, "keepdims", true); i++)
    items[i] = bn_drop_axes(items[i], 1U << axis);
  call->results[0] = bn_sequence_value(count, items);
}

// An optional that holds something is just that thing.
static void wrap(bn_call *call) {
  call->results[0] = call->values[0].kind ? call->values[0] : (bn_value){BN_EMPTY_VALUE};
}

static void unwrap(bn_call *call) {
  BN_REQUIRE(call->values[0].kind != BN_EMPTY_VALUE, "the optional is empty");
  wrap(call);
}

static void has_element(bn_call *call) {
  call->out[0] = bn_real(call->graph, BURNISH_BOOL, call->values[0].kind && call->values[0].kind != BN_EMPTY_VALUE);
}

const bn_operator bn_sequence_operators[] = {
    {"ConcatFromSequence", 11, "input_sequence:sequence", 1, "axis! new_axis", concatenate},
    {"Identity", 1, "input:value", 1, "", wrap},
    {"Optional", 15, "input?:value", 1, "type", wrap},
    {"OptionalGetElement", 15, "input:value", 1, "", unwrap},
    {"OptionalHasElement", 15, "input?:value", 1, "", has_element},
    {"SequenceAt", 11, "input_sequence:sequence position:integer", 1, "", element_at},
    {"SequenceConstruct", 11, "inputs*:any", 1, "", construct},
    {"SequenceEmpty", 11, "", 1, "dtype", construct},
    {"SequenceErase", 11, "input_sequence:sequence position?:integer", 1, "", erase},
    {"SequenceInsert", 11, "input_sequence:sequence tensor:any position?:integer", 1, "", insert},
    {"SequenceLength", 11, "input_sequence:sequence", 1, "", length},
    {"SplitToSequence", 11, "input:any split?:integer", 1, "axis keepdims", split},
    {0},
};
