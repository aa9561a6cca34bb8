// Classification losses.
#include "ops/operator.h"

enum { MEAN, SUM, NONE };

static bn_node *negative_log_likelihood(const bn_call *call, bn_node *x) {
  bn_require_rank(call, 1, x->rank - 1, x->rank - 1);
  bn_require_rank(call, 2, 1, 1);
  bn_node *target = bn_cast(call->in[1], BURNISH_INT64), *zero = bn_like(x, 0);
  for (int i = 0; i < target->rank; i++) bn_require_size(target->dims[i], x->dims[i + (i > 0)], "a size of the target");
  bn_node *ignored =
      bn_equal(target, bn_integer(call->graph, BURNISH_INT64, bn_int_attribute(call, "ignore_index", INT64_MIN)));
  target = bn_select(ignored, bn_like(target, 0), target);
  bn_node *weight = bn_select(ignored, zero, call->in[2] ? bn_take(call->in[2], target, 0) : bn_like(x, 1));
  bn_node *chosen = bn_drop_axes(bn_take_along(x, bn_insert_axes(target, 2), 1), 2);
  bn_node *loss = bn_select(ignored, zero, bn_mul(bn_unary(BN_NEG_FN, chosen), weight));
  uint32_t all = bn_axis_run(0, loss->rank);
  switch (bn_choice_attribute(call, "reduction", "mean sum none")) {
    case MEAN: return bn_div(bn_sum_away(loss, all), bn_sum_away(weight, all));
    case SUM: return bn_sum_away(loss, all);
    default: return loss;
  }
}

static void loss(bn_call *call) {
  bn_require_rank(call, 0, 2, BN_MAX_RANK);
  call->out[1] = call->row->variant ? bn_log_softmax(call->in[0], 2) : call->in[0];
  call->out[0] = negative_log_likelihood(call, call->out[1]);
}

const bn_operator bn_loss_operators[] = {
    {"NegativeLogLikelihoodLoss", 12, "input:real target:integer weight?:input", 1, "ignore_index reduction", loss,
     false, BN_WIDE},
    {"SoftmaxCrossEntropyLoss", 12, "scores:real labels:integer weights?:scores", 2, "ignore_index reduction", loss,
     true, BN_WIDE},
    {0},
};
