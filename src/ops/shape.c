// Operators that give the same elements another shape or order.
#include "ops/operator.h"

static void identity(bn_call *call) { call->out[0] = call->in[0]; }

static void dropout(bn_call *call) {
  bn_node *x = call->in[0];
  if (bn_constant_int(call, 2, 0) && bn_constant_real(call, 1, 0.5) != 0)
    bn_fail(BURNISH_UNSUPPORTED, "training mode is not supported");
  call->out[0] = x;
  call->out[1] = bn_spread(bn_real(call->graph, call->op->version < 10 ? x->type : BURNISH_BOOL, 1), x);
}

// Whether a size is at least `bound`, as 1 or 0. Where only input shapes decide it, this assumes the typical case.
static bn_dim reaches(bn_dim size, int64_t bound) {
  bn_dim limit = bn_dim_of(size->owner, bound);
  if (!size->segment && size->typical >= bound && bn_claim_at_most(limit, size)) return bn_dim_of(size->owner, 1);
  return bn_dim_less(bn_dim_plus(limit, -1), size);
}

static void reshape(bn_call *call) {
  bn_node *x = call->in[0];
  bn_sizes given = bn_size_list(call, 1, NULL, -1);
  bn_shape shape = {0};
  bn_push_dims(&shape, given.at, given.count);
  bn_dim one = bn_int(call->graph, 1), inferred[BN_MAX_RANK];
  bool zero_copies = !bn_int_attribute(call, "allowzero", 0);
  int open_count = 0;
  for (int i = 0; i < shape.rank; i++) {
    // `inferred` is 1 for a size of -1, which counts as 1 until the others are known.
    bn_dim size = shape.dims[i];
    inferred[i] = bn_dim_sub(one, reaches(size, 0));
    open_count += bn_dim_is(inferred[i], 1);
    size = bn_dim_is(inferred[i], 0) ? size : bn_dim_max(size, inferred[i]);
    BN_REQUIRE(!zero_copies || i < x->rank || !bn_dim_is(size, 0), "a size of 0 copies axis %d, which %s lacks", i,
               bn_describe(x));
    if (zero_copies && i < x->rank && size != x->dims[i])
      size = bn_dim_add(size, bn_dim_mul(x->dims[i], bn_dim_sub(one, reaches(size, 1))));
    shape.dims[i] = size;
  }
  BN_REQUIRE(open_count <= 1, "the shape has more than one size of -1");
  bn_dim known = bn_dim_product(&call->graph->dims, shape.dims, shape.rank);
  BN_REQUIRE(!open_count || !bn_dim_is(known, 0), "a size of -1 is ambiguous beside a size of 0");
  for (int i = 0; i < shape.rank; i++) {
    if (bn_dim_is(inferred[i], 0)) continue;
    bn_dim rest = bn_dim_exact_div(x->count, known);
    if (!rest) rest = bn_dim_div(x->count, known);
    shape.dims[i] = bn_dim_add(shape.dims[i], bn_dim_mul(inferred[i], bn_dim_plus(rest, -1)));
  }
  call->out[0] = bn_reshape_to(x, &shape);
}

static void flatten(bn_call *call) {
  bn_node *x = call->in[0];
  int axis = bn_int_attribute(call, "axis", 1) == x->rank ? x->rank : bn_axis_attribute(call, 1, x->rank);
  call->out[0] = BN_RESHAPE(x, bn_extent(x, 0, axis), bn_extent(x, axis, x->rank));
}

// The rank depends on this, so a size that might be 1 is assumed to stay on its typical side.
static bool is_single(bn_dim size) {
  if (size->min > 1) return false;
  if (!size->segment && size->typical > 1) return !bn_claim_at_most(bn_dim_of(size->owner, 2), size);
  return bn_dim_fix(size) == 1;
}

static void squeeze(bn_call *call) {
  bn_node *x = call->in[0];
  bn_ints list = bn_constant_ints(call, 1, "axes");
  uint32_t axes = bn_axes(list, x->rank, NULL);
  for (int i = 0; i < x->rank; i++) {
    if (!list.count && is_single(x->dims[i])) axes |= 1U << i;
    if (axes >> i & 1) bn_require_size(x->dims[i], bn_int(call->graph, 1), "the size of a squeezed axis");
  }
  call->out[0] = bn_drop_axes(x, axes);
}

static void unsqueeze(bn_call *call) {
  bn_node *x = call->in[0];
  bn_ints list = bn_constant_ints(call, 1, "axes");
  if (list.count > BN_MAX_RANK - x->rank)
    bn_fail(BURNISH_UNSUPPORTED, "it needs a rank above the limit of %d", BN_MAX_RANK);
  call->out[0] = bn_insert_axes(x, bn_axes(list, x->rank + list.count, NULL));
}

static void transpose(bn_call *call) {
  bn_node *x = call->in[0];
  bn_ints list = bn_ints_attribute(call, "perm");
  BN_REQUIRE(!list.at || list.count == x->rank, "'perm' has %d axes, but the input is %s", list.count, bn_describe(x));
  int order[BN_MAX_RANK];
  for (int i = 0; i < x->rank; i++) order[i] = x->rank - 1 - i;
  bn_axes(list, x->rank, order);
  call->out[0] = bn_permute(x, order);
}

static void expand(bn_call *call) {
  bn_sizes sizes = bn_size_list(call, 1, NULL, 0);
  call->out[0] = bn_expand(call->in[0], sizes.count, sizes.at);
}

static void tile(bn_call *call) {
  bn_node *x = call->in[0];
  bn_sizes repeats = bn_size_list(call, 1, NULL, 0);
  BN_REQUIRE(repeats.count == x->rank, "there are %d repeats, but the input is %s", repeats.count, bn_describe(x));
  for (int i = 0; i < repeats.count; i++) {
    if (bn_dim_is(repeats.at[i], 1)) continue;
    x = bn_insert_axes(x, 1U << i);
    bn_shape shape = bn_shape_of(x);
    shape.dims[i] = repeats.at[i];
    x = bn_merge_axes(bn_broadcast(x, shape.rank, shape.dims), i, i + 2);
  }
  call->out[0] = x;
}

static void depth_to_space(bn_call *call) {
  bn_require_rank(call, 0, 4, 4);
  bn_dim block = bn_int(call->graph, bn_size_attribute(call, "blocksize", 1, 1));
  bn_node *x = call->in[0];
  if (bn_choice_attribute(call, "mode", "DCR CRD"))
    x = BN_PERMUTE(bn_split_axis(bn_split_axis(x, 1, NULL, block), 1, NULL, block), 0, 1, 4, 2, 5, 3);
  else
    x = BN_PERMUTE(bn_split_axis(bn_split_axis(x, 1, block, NULL), 2, block, NULL), 0, 3, 4, 1, 5, 2);
  call->out[0] = bn_merge_axes(bn_merge_axes(x, 4, 6), 2, 4);
}

static void space_to_depth(bn_call *call) {
  bn_require_rank(call, 0, 4, 4);
  bn_dim block = bn_int(call->graph, bn_size_attribute(call, "blocksize", 1, 1));
  bn_node *x = bn_split_axis(bn_split_axis(call->in[0], 3, NULL, block), 2, NULL, block);
  x = bn_choice_attribute(call, "mode", "DCR CRD") ? BN_PERMUTE(x, 0, 1, 3, 5, 2, 4) : BN_PERMUTE(x, 0, 3, 5, 1, 2, 4);
  call->out[0] = bn_merge_axes(x, 1, 4);
}

const bn_operator bn_shape_operators[] = {
    {"DepthToSpace", 1, "input:any", 1, "blocksize! mode", depth_to_space},
    {"Dropout", 7, "data:real", 2, "ratio", dropout},
    {"Dropout", 12, "data:real ratio?:real training_mode?:bool", 2, "seed", dropout},
    {"Expand", 8, "input:any shape:integer", 1, "", expand},
    {"Flatten", 1, "input:any", 1, "axis", flatten},
    {"Identity", 1, "input:any", 1, "", identity},
    {"Reshape", 5, "data:any shape:integer", 1, "allowzero", reshape},
    {"SpaceToDepth", 1, "input:any", 1, "blocksize! mode", space_to_depth},
    {"Squeeze", 1, "data:any", 1, "axes", squeeze},
    {"Squeeze", 13, "data:any axes?:integer", 1, "", squeeze},
    {"Tile", 6, "input:any repeats:integer", 1, "", tile},
    {"Transpose", 1, "data:any", 1, "perm", transpose},
    {"Unsqueeze", 1, "data:any", 1, "axes!", unsqueeze},
    {"Unsqueeze", 13, "data:any axes:integer", 1, "", unsqueeze},
    {0},
};
