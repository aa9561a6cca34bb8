// Operators that make a tensor from attributes or sizes.
#include <math.h>

#include "ops/operator.h"

static void constant(bn_call *call) {
  const burnish_operator *op = call->op;
  BN_REQUIRE(op->attribute_count == 1, "it has %d attributes, but takes one", op->attribute_count);
  const burnish_attribute *value = bn_attribute(call, "value", BURNISH_ATTRIBUTE_TENSOR);
  if (value) {
    call->out[0] = bn_literal(call->graph, value->tensor);
    return;
  }
  const burnish_attribute *reals = bn_attribute(call, "value_floats", BURNISH_ATTRIBUTE_FLOATS);
  bn_ints ints = bn_ints_attribute(call, "value_ints");
  if (reals) {
    float *data = BN_NEW(call->graph->arena, float, reals->count + 1);
    for (int i = 0; i < reals->count; i++) data[i] = (float)reals->floats[i];
    call->out[0] = bn_literal(call->graph, &(burnish_tensor){BURNISH_FLOAT32, 1, {reals->count}, data});
  } else if (ints.at) {
    call->out[0] = bn_literal(call->graph, &(burnish_tensor){BURNISH_INT64, 1, {ints.count}, (void *)ints.at});
  } else if (bn_attribute(call, "value_int", BURNISH_ATTRIBUTE_INTS)) {
    call->out[0] = bn_integer(call->graph, BURNISH_INT64, bn_int_attribute(call, "value_int", 0));
  } else {
    call->out[0] = bn_real(call->graph, BURNISH_FLOAT32, bn_real_attribute(call, "value_float", 0));
  }
}

static void constant_of_shape(bn_call *call) {
  const burnish_attribute *given = bn_attribute(call, "value", BURNISH_ATTRIBUTE_TENSOR);
  bn_node *value = given ? bn_literal(call->graph, given->tensor) : bn_real(call->graph, BURNISH_FLOAT32, 0);
  BN_REQUIRE(bn_dim_is(value->count, 1), "attribute 'value' is %s, but must have one element", bn_describe(value));
  bn_sizes sizes = bn_size_list(call, 0, NULL, 0);
  call->out[0] = bn_expand(bn_reshape(value, 0, value->dims), sizes.count, sizes.at);
}

static void shape(bn_call *call) {
  const bn_node *x = call->in[0];
  int64_t bounds[] = {bn_int_attribute(call, "start", 0), bn_int_attribute(call, "end", x->rank)};
  for (int i = 0; i < 2; i++) bounds[i] = bounds[i] < 0 ? BN_MAX(bounds[i] + x->rank, 0) : BN_MIN(bounds[i], x->rank);
  call->out[0] = bn_dim_vector(call->graph, (int)BN_MAX(bounds[1] - bounds[0], 0), x->dims + bounds[0]);
}

static void size(bn_call *call) { call->out[0] = bn_dim_scalar(call->graph, call->in[0]->count); }

static bn_dim range_length(bn_node *start, bn_node *limit, bn_node *delta) {
  bn_graph *graph = start->graph;
  const void *known = bn_constant_data(delta);
  double step = known ? bn_read_real(delta->type, known, 0) : 0;
  BN_REQUIRE(!known || step != 0, "its delta is 0");
  if (known && start->values && limit->values && fabs(step) <= BN_MAX_ELEMENTS) {
    bn_dim span = bn_dim_times(bn_dim_sub(limit->values[0], start->values[0]), step < 0 ? -1 : 1);
    return bn_dim_max(bn_dim_ceil_div(span, (int64_t)fabs(step)), bn_int(graph, 0));
  }
  bn_node *span = bn_sub(bn_cast(limit, BURNISH_FLOAT64), bn_cast(start, BURNISH_FLOAT64));
  if (!bn_is_float(start->type)) span = bn_cast(bn_sub(limit, start), BURNISH_FLOAT64);
  bn_node *length = bn_unary(BN_CEIL_FN, bn_div(span, bn_cast(delta, BURNISH_FLOAT64)));
  // The clamp keeps the cast defined; a length past the limit is then refused.
  length = bn_clamp(length, bn_like(length, 0), bn_like(length, 2.0 * BN_MAX_ELEMENTS));
  return bn_as_dims(bn_cast(length, BURNISH_INT64), 0, BN_MAX_ELEMENTS)[0];
}

static void range(bn_call *call) {
  bn_dtype type = call->in[0]->type;
  bn_node *parts[3];
  for (int i = 0; i < 3; i++) parts[i] = bn_cast(bn_scalar_input(call, i), bn_is_float(type) ? type : BURNISH_INT64);
  bn_node *steps = bn_cast(bn_iota(call->graph, range_length(parts[0], parts[1], parts[2])), parts[0]->type);
  double known;
  if (!bn_is_uniform(parts[2], &known) || known != 1) steps = bn_mul(steps, parts[2]);
  if (!bn_is_uniform(parts[0], &known) || known != 0) steps = bn_add(steps, parts[0]);
  call->out[0] = bn_cast(steps, type);
}

// How far each element of the last two axes lies above the diagonal.
static bn_node *diagonals(const bn_node *x) {
  return bn_sub(bn_positions_in(x, x->rank - 1), bn_positions_in(x, x->rank - 2));
}

static void eye(bn_call *call) {
  bn_require_rank(call, 0, 2, 2);
  bn_node *k = bn_integer(call->graph, BURNISH_INT64, bn_int_attribute(call, "k", 0));
  call->out[0] = bn_cast(bn_equal(diagonals(call->in[0]), k), bn_type_attribute(call, "dtype", call->in[0]->type));
}

static void triangle(bn_call *call) {
  bn_require_rank(call, 0, 2, BN_MAX_RANK);
  bn_node *x = call->in[0], *above = diagonals(x);
  bn_node *k = call->in[1] ? bn_cast(bn_scalar_input(call, 1), BURNISH_INT64) : bn_like(above, 0);
  bn_node *kept = bn_flag_attribute(call, "upper", true) ? bn_at_most(k, above) : bn_at_most(above, k);
  call->out[0] = bn_select(kept, x, bn_like(x, 0));
}

static void one_hot(bn_call *call) {
  bn_node *indices = bn_cast(call->in[0], BURNISH_INT64), *values = call->in[2];
  bn_require_rank(call, 2, 1, 1);
  bn_require_size(values->count, bn_int(call->graph, 2), "the number of values");
  int rank = indices->rank + 1, axis = bn_axis_attribute(call, -1, rank);
  bn_dim depth = bn_one_size(call, 1, 0);
  bn_node *wrapped = bn_add(indices, bn_size_like(indices, depth));
  if (call->op->version >= 11) indices = bn_select(bn_less(indices, bn_like(indices, 0)), wrapped, indices);
  indices = bn_insert_axes(indices, 1U << axis);
  bn_node *hot = bn_equal(indices, bn_positions(depth, call->graph, axis, rank));
  call->out[0] = bn_select(hot, bn_pick(values, 0, 1), bn_pick(values, 0, 0));
}

const bn_operator bn_source_operators[] = {
    {"Constant", 1, "", 1, "value value_float value_floats value_int value_ints", constant},
    {"ConstantOfShape", 9, "input:integer", 1, "value", constant_of_shape},
    {"EyeLike", 9, "input:any", 1, "dtype k", eye},
    {"OneHot", 9, "indices:number depth:number values:any", 1, "axis", one_hot},
    {"Range", 11, "start:number limit:start delta:start", 1, "stash_type", range, 0, BN_WIDE},
    {"Shape", 1, "data:any", 1, "start end", shape},
    {"Size", 1, "data:any", 1, "", size},
    {"Trilu", 14, "input:any k?:integer", 1, "upper", triangle},
    {0},
};
