// Matrix products.
#include "ops/linear.h"

bn_node *bn_matmul(bn_node *a, bn_node *b) {
  BN_REQUIRE(a->rank && b->rank, "%s and %s cannot be multiplied as matrices", bn_describe(a), bn_describe(b));
  bn_node *y = bn_dot(bn_insert_axes(a, a->rank == 1), bn_insert_axes(b, b->rank == 1 ? 2 : 0));
  return bn_drop_axes(y, (a->rank == 1) << (y->rank - 2) | (b->rank == 1) << (y->rank - 1));
}

static void matmul(bn_call *call) { call->out[0] = bn_matmul(call->in[0], call->in[1]); }

static bn_node *scaled(bn_node *x, double factor) {
  if (factor == 1) return x;
  return bn_cast(bn_times(bn_is_float(x->type) ? bn_widen(x) : bn_cast(x, BURNISH_FLOAT64), factor), x->type);
}

static bn_node *transposed_product(const bn_call *call) {
  bn_node *a = call->in[0], *b = call->in[1];
  if (bn_int_attribute(call, "transA", 0) && a->rank > 1) a = bn_transpose(a);
  if (bn_int_attribute(call, "transB", 0) && b->rank > 1) b = bn_transpose(b);
  return scaled(bn_matmul(a, b), bn_real_attribute(call, "alpha", 1));
}

static void gemm(bn_call *call) {
  bn_require_rank(call, 0, 2, 2);
  bn_require_rank(call, 1, 2, 2);
  bn_node *y = transposed_product(call);
  double beta = bn_real_attribute(call, "beta", 1);
  call->out[0] = call->in[2] && beta != 0 ? bn_add(y, bn_spread(scaled(call->in[2], beta), y)) : y;
}

static void fused_matmul(bn_call *call) {
  static const char *const moves[] = {"transBatchA", "transBatchB"};
  for (int i = 0; i < 2; i++) {
    if (!bn_int_attribute(call, moves[i], 0)) continue;
    bn_require_rank(call, i, 3, BN_MAX_RANK);
    call->in[i] = bn_move_axis(call->in[i], 0, call->in[i]->rank - 2);
  }
  call->out[0] = transposed_product(call);
}

const bn_operator bn_linear_operators[] = {
    {"Gemm", 7, "A:number B:A C?:A", 1, "alpha beta transA transB", gemm},
    {"MatMul", 1, "A:number B:A", 1, "", matmul},
    {"com.microsoft::FusedMatMul", 1, "A:real B:A", 1, "alpha transA transB transBatchA transBatchB", fused_matmul},
    {0},
};
