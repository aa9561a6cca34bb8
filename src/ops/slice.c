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
  bn_dim *bounds = BN_NEW(call->graph->arena, bn_dim, BN_MAX_RANK);
  for (int i = 0; i < count; i++) {
    bn_node *bound = bn_element(x, i);
    if (!bound->values || bound->constant)
      bound = bn_clamp(bound, bn_like(x, -BN_MAX_ELEMENTS), bn_like(x, BN_MAX_ELEMENTS));
    bounds[i] = bn_as_dims(bound, -BN_MAX_ELEMENTS, BN_MAX_ELEMENTS)[0];
  }
  return (bn_sizes){(int)count, bounds};
}

static bn_dim clamp_position(bn_dim position, bn_dim size, bn_dim low, bn_dim high) {
  if (position->min >= BN_MAX_ELEMENTS) return high;
  return bn_dim_min(position->max <= -BN_MAX_ELEMENTS ? low : bn_dim_max(bn_from_end(position, size), low), high);
}

static bn_node *slice_axis(bn_node *x, int axis, bn_dim start, bn_dim end, bn_dim step) {
  bn_dim zero = bn_int(x->graph, 0), one = bn_int(x->graph, 1), size = x->dims[axis];
  bn_dim backwards = bn_dim_less(step, zero), stride = bn_dim_max(step, bn_dim_sub(zero, step)),
         high = bn_dim_sub(size, backwards);
  BN_REQUIRE(bn_claim_at_most(one, stride), "a step is 0");
  // Going forwards, a start past the end just leaves nothing, so the formulas can do without that clamp.
  bool plain = backwards == zero && start->min >= 0 && start->max <= INT32_MAX;
  if (!plain) start = clamp_position(start, size, zero, high);
  end = clamp_position(end, size, bn_dim_sub(zero, backwards), high);
  bn_dim span = bn_dim_mul(bn_dim_sub(end, start), bn_dim_sub(one, bn_dim_times(backwards, 2)));
  bn_dim count = bn_dim_max(bn_dim_div(bn_dim_add(span, bn_dim_sub(stride, one)), stride), zero);
  if (bn_dim_is_constant(step)) return bn_slice(x, axis, start, count, count->max <= 1 ? 1 : step->min);
  bn_node *at = bn_iota(x->graph, count);
  return bn_take(x, bn_add(bn_mul(at, bn_size_like(at, step)), bn_size_like(at, start)), axis);
}

static void slice(bn_call *call) {
  bn_node *x = call->in[0];
  bn_sizes starts = slice_bounds(call, 1, "starts"), ends = slice_bounds(call, 2, "ends");
  bn_sizes steps = call->in[4] ? slice_bounds(call, 4, "steps") : (bn_sizes){starts.count};
  bn_ints list = bn_or_all_axes(bn_constant_ints(call, 3, "axes"), starts.count);
  BN_REQUIRE(ends.count == starts.count && list.count == starts.count && steps.count == starts.count,
             "its starts, ends, axes and steps differ in length");
  int axes[BN_MAX_RANK];
  bn_axes(list, x->rank, axes);
  for (int i = 0; i < list.count; i++)
    x = slice_axis(x, axes[i], starts.at[i], ends.at[i], steps.at ? steps.at[i] : bn_int(call->graph, 1));
  call->out[0] = x;
}

static void split(bn_call *call) {
  bn_node *x = call->in[0];
  int axis = bn_axis_attribute(call, 0, x->rank), count = call->op->output_count;
  bn_sizes sizes = bn_size_list(call, 1, "split", 0);
  int64_t parts = sizes.count ? sizes.count : bn_int_attribute(call, "num_outputs", count);
  BN_REQUIRE(parts == count, "it makes %lld parts, but has %d outputs", (long long)parts, count);
  bn_dim even = bn_dim_ceil_div(x->dims[axis], count);
  if (!sizes.count && call->op->version < 18) bn_split_axis(x, axis, bn_int(call->graph, count), even);
  bn_cut(x, axis, count, sizes.count ? sizes.at : NULL, even, call->out);
}

static void concat(bn_call *call) {
  call->out[0] = bn_concat(call->op->input_count, call->in, bn_axis_attribute(call, 0, call->in[0]->rank));
}

enum { CONSTANT, REFLECT, EDGE, WRAP };

// The `count` elements that go before or after an axis, when that is shorter than it.
static bn_node *margin(bn_node *x, int axis, bn_dim count, bool after, int mode) {
  bn_dim size = x->dims[axis], zero = bn_int(x->graph, 0);
  if (mode == REFLECT) return bn_slice(x, axis, after ? bn_dim_plus(size, -2) : count, count, -1);
  if (mode == EDGE) return bn_slice(x, axis, after ? bn_dim_plus(size, -1) : zero, count, 0);
  return bn_slice(x, axis, after ? zero : bn_dim_sub(size, count), count, 1);
}

// Pads with the tensor's own elements: those that are left once any negative amount has been cropped.
static bn_node *extend(bn_node *x, int axis, bn_dim before, bn_dim after, int mode) {
  if (bn_dim_is(before, 0) && bn_dim_is(after, 0)) return x;
  if (before->min >= 0 && after->min >= 0 && bn_dim_at_most(bn_dim_plus(bn_dim_max(before, after), 1), x->dims[axis]))
    return bn_concat(3, (bn_node *[]){margin(x, axis, before, false, mode), x, margin(x, axis, after, true, mode)},
                     axis);
  bn_dim zero = bn_int(x->graph, 0), first = bn_dim_max(bn_dim_sub(zero, before), zero);
  bn_dim last = bn_dim_plus(bn_dim_add(bn_dim_sub(x->dims[axis], first), bn_dim_min(after, zero)), -1);
  bn_node *at = bn_iota(x->graph, bn_dim_add(x->dims[axis], bn_dim_add(before, after)));
  bn_node *period = bn_size_like(at, mode == REFLECT ? bn_dim_times(last, 2) : bn_dim_plus(last, 1));
  at = bn_sub(at, bn_size_like(at, bn_dim_max(before, zero)));
  if (mode == EDGE) at = bn_clamp(at, bn_like(at, 0), bn_size_like(at, last));
  if (mode == WRAP) at = bn_modulo(at, period);
  if (mode == REFLECT) {
    at = bn_binary(BN_REM_FN, bn_abs(at), period);
    at = bn_min(at, bn_sub(period, at));
  }
  return bn_take(x, first == zero ? at : bn_add(at, bn_size_like(at, first)), axis);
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
