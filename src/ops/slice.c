// Cutting, joining and padding.
#include "ops/operator.h"

// Slice bounds may be any integers, and mean the same once they are this far out.
static bn_sizes slice_bounds(bn_call *call, int input, const char *attribute) {
  bn_ints given = bn_ints_attribute(call, attribute);
  bn_node *x = call->in[input];
  if (!x) x = bn_literal(call->graph, &(burnish_tensor){BURNISH_INT64, 1, {given.count}, (void *)given.at});
  x = bn_cast(x, BURNISH_INT64);
  int64_t count = bn_dim_fix(x->count);
  BN_REQUIRE(count <= call->in[0]->rank, "'%s' has %lld elements, but the input is %s", attribute, (long long)count,
             bn_describe(call->in[0]));
  if (!x->values && !x->constant) x = bn_clamp(x, bn_like(x, -BN_MAX_ELEMENTS), bn_like(x, BN_MAX_ELEMENTS));
  const bn_dim *values = count ? bn_as_dims(x, -BN_MAX_ELEMENTS, BN_MAX_ELEMENTS) : NULL;
  bn_dim *bounds = BN_NEW(call->graph->arena, bn_dim, BN_MAX_RANK);
  for (int i = 0; i < count; i++) {
    int64_t far = values[i]->min > BN_MAX_ELEMENTS ? 1 : values[i]->max < -BN_MAX_ELEMENTS ? -1 : 0;
    bounds[i] = far ? bn_int(call->graph, far * BN_MAX_ELEMENTS) : values[i];
  }
  return (bn_sizes){(int)count, bounds};
}

static bn_dim clamp_position(bn_dim position, bn_dim size, int64_t low, bn_dim high) {
  if (position->min >= BN_MAX_ELEMENTS) return high;
  bn_dim least = bn_dim_of(size->owner, low);
  return bn_dim_min(position->max <= -BN_MAX_ELEMENTS ? least : bn_dim_max(bn_from_end(position, size), least), high);
}

static bn_node *slice_axis(bn_node *x, int axis, bn_dim start, bn_dim end, int64_t step) {
  BN_REQUIRE(step, "a step is 0");
  step = BN_MAX(BN_MIN(step, BN_MAX_ELEMENTS), -BN_MAX_ELEMENTS);
  bn_dim size = x->dims[axis], high = step > 0 ? size : bn_dim_plus(size, -1);
  start = clamp_position(start, size, 0, high);
  end = clamp_position(end, size, step > 0 ? 0 : -1, high);
  bn_dim span = step > 0 ? bn_dim_sub(end, start) : bn_dim_sub(start, end);
  bn_dim count = bn_dim_max(bn_dim_ceil_div(span, step > 0 ? step : -step), bn_int(x->graph, 0));
  return bn_slice(x, axis, start, count, count->max <= 1 ? 1 : step);
}

static void slice(bn_call *call) {
  bn_node *x = call->in[0];
  bn_sizes starts = slice_bounds(call, 1, "starts"), ends = slice_bounds(call, 2, "ends");
  bn_ints list = bn_or_all_axes(bn_constant_ints(call, 3, "axes"), starts.count);
  bn_ints steps = bn_constant_ints(call, 4, NULL);
  BN_REQUIRE(ends.count == starts.count && list.count == starts.count && (!steps.at || steps.count == starts.count),
             "its starts, ends, axes and steps differ in length");
  int axes[BN_MAX_RANK];
  bn_axes(list, x->rank, axes);
  for (int i = 0; i < list.count; i++) x = slice_axis(x, axes[i], starts.at[i], ends.at[i], steps.at ? steps.at[i] : 1);
  call->out[0] = x;
}

static void split(bn_call *call) {
  bn_node *x = call->in[0];
  int axis = bn_axis_attribute(call, 0, x->rank), count = call->op->output_count;
  bn_sizes sizes = bn_size_list(call, 1, "split", 0);
  int64_t parts = sizes.count ? sizes.count : bn_int_attribute(call, "num_outputs", count);
  BN_REQUIRE(parts == count, "it makes %lld parts, but has %d outputs", (long long)parts, count);
  bn_dim whole = x->dims[axis], start = bn_int(call->graph, 0), even = bn_dim_ceil_div(whole, count);
  if (!sizes.count && call->op->version < 18) bn_split_axis(x, axis, bn_int(call->graph, count), even);
  for (int i = 0; i < count; i++) {
    bn_dim size = sizes.count ? sizes.at[i] : bn_dim_min(even, bn_dim_sub(whole, start));
    BN_REQUIRE(bn_claim_at_most(bn_dim_add(start, size), whole), "its parts are longer than axis %d of %s", axis,
               bn_describe(x));
    call->out[i] = bn_slice(x, axis, start, size, 1);
    start = bn_dim_add(start, size);
  }
  if (sizes.count) bn_require_size(start, whole, "the sum of the parts' sizes");
}

static void concat(bn_call *call) {
  call->out[0] = bn_concat(call->op->input_count, call->in, bn_axis_attribute(call, 0, call->in[0]->rank));
}

enum { CONSTANT, REFLECT, EDGE, WRAP };

// Pads with the tensor's own elements.
static bn_node *extend(bn_node *x, int axis, bn_dim before, bn_dim after, int mode) {
  bn_graph *graph = x->graph;
  bn_dim zero = bn_int(graph, 0);
  x = bn_pad_axis(x, axis, bn_dim_min(before, zero), bn_dim_min(after, zero), NULL);
  before = bn_dim_max(before, zero);
  after = bn_dim_max(after, zero);
  if (before == zero && after == zero) return x;
  bn_dim size = x->dims[axis], last = bn_dim_plus(size, -1);
  bn_node *at = bn_iota(graph, bn_dim_add(size, bn_dim_add(before, after)));
  at = bn_sub(at, bn_size_like(at, before));
  if (mode == EDGE) return bn_take(x, bn_clamp(at, bn_like(at, 0), bn_size_like(at, last)), axis);
  if (mode == WRAP) return bn_take(x, bn_modulo(at, bn_size_like(at, size)), axis);
  at = bn_abs(at);
  if (!bn_dim_at_most(bn_dim_max(before, after), last))
    at = bn_binary(BN_REM_FN, at, bn_size_like(at, bn_dim_times(last, 2)));
  return bn_take(x, bn_min(at, bn_sub(bn_size_like(at, bn_dim_times(last, 2)), at)), axis);
}

static void pad(bn_call *call) {
  bn_node *x = call->in[0];
  int axes[BN_MAX_RANK], mode = bn_choice_attribute(call, "mode", "constant reflect edge wrap");
  bn_ints list = bn_or_all_axes(bn_constant_ints(call, 3, NULL), x->rank);
  bn_axes(list, x->rank, axes);
  bn_sizes pads = bn_size_list(call, 1, "pads", -BN_MAX_ELEMENTS);
  BN_REQUIRE(pads.count == 2 * list.count, "there are %d pads, but %d axes need two each", pads.count, list.count);
  bn_dim before[BN_MAX_RANK], after[BN_MAX_RANK];
  for (int i = 0; i < x->rank; i++) before[i] = after[i] = bn_int(call->graph, 0);
  for (int i = 0; i < list.count; i++) {
    before[axes[i]] = pads.at[i];
    after[axes[i]] = pads.at[list.count + i];
    if (mode != CONSTANT) x = extend(x, axes[i], pads.at[i], pads.at[list.count + i], mode);
  }
  bool has_value = call->in[2] && !bn_dim_is(call->in[2]->count, 0);
  bn_node *value = has_value ? bn_scalar_input(call, 2) : bn_like(x, bn_real_attribute(call, "value", 0));
  call->out[0] = mode == CONSTANT ? bn_pad(x, before, after, value) : x;
}

static void center_crop_pad(bn_call *call) {
  bn_node *x = call->in[0];
  int axes[BN_MAX_RANK];
  bn_ints list = bn_or_all_axes(bn_ints_attribute(call, "axes"), x->rank);
  bn_axes(list, x->rank, axes);
  bn_sizes sizes = bn_size_list(call, 1, NULL, 0);
  BN_REQUIRE(sizes.count == list.count, "the shape has %d sizes, but there are %d axes", sizes.count, list.count);
  for (int i = 0; i < list.count; i++) {
    // Half of the change goes before, rounded towards zero.
    bn_dim change = bn_dim_sub(sizes.at[i], x->dims[axes[i]]);
    bn_dim before = bn_dim_div(bn_dim_add(change, bn_dim_less(change, bn_int(call->graph, 0))), bn_int(call->graph, 2));
    x = bn_pad_axis(x, axes[i], before, bn_dim_sub(change, before), NULL);
  }
  call->out[0] = x;
}

const bn_operator bn_slice_operators[] = {
    {"CenterCropPad", 18, "input_data:any shape:integer", 1, "axes", center_crop_pad},
    {"Concat", 4, "inputs*:any", 1, "axis!", concat},
    {"Pad", 2, "data:any", 1, "pads! mode value", pad},
    {"Pad", 11, "data:any pads:integer constant_value?:data axes?:integer", 1, "mode", pad},
    {"Slice", 1, "data:any", 1, "starts! ends! axes", slice},
    {"Slice", 10, "data:any starts:integer ends:integer axes?:integer steps?:integer", 1, "", slice},
    {"Split", 2, "input:any", BN_MANY, "axis split", split},
    {"Split", 13, "input:any split?:integer", BN_MANY, "axis num_outputs", split},
    {0},
};
