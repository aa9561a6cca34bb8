// Reading at indices.
#include "ops/operator.h"

static void gather(bn_call *call) {
  call->out[0] = bn_take(call->in[0], call->in[1], bn_axis_attribute(call, 0, call->in[0]->rank));
}

static void gather_elements(bn_call *call) {
  bn_node *x = call->in[0];
  bn_require_rank(call, 1, x->rank, x->rank);
  call->out[0] = bn_take_along(x, call->in[1], bn_axis_attribute(call, 0, x->rank));
}

static void gather_nd(bn_call *call) {
  bn_require_rank(call, 1, 1, BN_MAX_RANK);
  bn_node *x = call->in[0], *indices = call->in[1], *columns[BN_MAX_RANK];
  int outer = indices->rank - 1, sources[BN_MAX_RANK];
  int64_t batch = bn_size_attribute(call, "batch_dims", 0, 0), depth = bn_dim_fix(indices->dims[outer]);
  BN_REQUIRE(batch <= outer && batch + depth <= x->rank, "indices %s with %lld batch axes do not fit data %s",
             bn_describe(indices), (long long)batch, bn_describe(x));
  int rest = (int)(batch + depth);
  bn_shape shape = {0};
  bn_push_dims(&shape, indices->dims, outer);
  bn_push_dims(&shape, x->dims + rest, x->rank - rest);
  for (int i = 0; i < x->rank; i++) sources[i] = i < batch ? i : i < rest ? -1 : outer + i - rest;
  for (int i = 0; i < batch; i++)
    bn_require_size(indices->dims[i], x->dims[i], "the size of a batch axis of the indices");
  for (int i = 0; i < depth; i++) columns[i] = bn_align(bn_pick(indices, outer, i), 0, shape.rank);
  call->out[0] = bn_gather(x, shape.rank, shape.dims, sources, columns);
}

static void reverse_sequence(bn_call *call) {
  bn_require_rank(call, 1, 1, 1);
  bn_node *x = call->in[0];
  int time = bn_axis(bn_int_attribute(call, "time_axis", 0), x->rank);
  int batch = bn_axis(bn_int_attribute(call, "batch_axis", 1), x->rank);
  BN_REQUIRE(time != batch, "the time axis and the batch axis are the same");
  call->out[0] = bn_reverse_within(x, time, bn_align(call->in[1], batch, x->rank));
}

static void non_zero(bn_call *call) {
  bn_node *x = call->in[0], *rows[BN_MAX_RANK];
  bn_node *flat = bn_true_positions(bn_merge_axes(bn_cast(x, BURNISH_BOOL), 0, x->rank));
  for (int i = 0; i < x->rank; i++) {
    rows[i] = i == x->rank - 1 ? flat : bn_div(flat, bn_size_like(flat, bn_extent(x, i + 1, x->rank)));
    if (i) rows[i] = bn_binary(BN_REM_FN, rows[i], bn_size_like(flat, x->dims[i]));
  }
  call->out[0] =
      x->rank ? bn_stack(x->rank, rows, 0) : bn_broadcast(flat, 2, (bn_dim[]){bn_int(call->graph, 0), flat->count});
}

static void compress(bn_call *call) {
  bn_require_rank(call, 1, 1, 1);
  bn_node *x = call->in[0];
  if (!bn_attribute(call, "axis", BURNISH_ATTRIBUTE_INTS)) x = bn_merge_axes(x, 0, x->rank);
  call->out[0] = bn_take(x, bn_true_positions(call->in[1]), bn_axis_attribute(call, 0, x->rank));
}

const bn_operator bn_gather_operators[] = {
    {"Compress", 9, "input:any condition:bool", 1, "axis", compress},
    {"Gather", 1, "data:any indices:integer", 1, "axis", gather},
    {"GatherElements", 11, "data:any indices:integer", 1, "axis", gather_elements},
    {"GatherND", 11, "data:any indices:integer", 1, "batch_dims", gather_nd},
    {"NonZero", 9, "X:any", 1, "", non_zero},
    {"ReverseSequence", 10, "input:any sequence_lens:integer", 1, "batch_axis time_axis", reverse_sequence},
    {0},
};
