// Short spellings and shared pieces for composing operators from primitives.
#pragma once

#include "ir/graph.h"

// ---- Arithmetic

static inline bn_node *bn_add(bn_node *a, bn_node *b) { return bn_binary(BN_ADD_FN, a, b); }
static inline bn_node *bn_sub(bn_node *a, bn_node *b) { return bn_binary(BN_SUB_FN, a, b); }
static inline bn_node *bn_mul(bn_node *a, bn_node *b) { return bn_binary(BN_MUL_FN, a, b); }
static inline bn_node *bn_div(bn_node *a, bn_node *b) { return bn_binary(BN_DIV_FN, a, b); }
static inline bn_node *bn_max(bn_node *a, bn_node *b) { return bn_binary(BN_MAX_FN, a, b); }
static inline bn_node *bn_min(bn_node *a, bn_node *b) { return bn_binary(BN_MIN_FN, a, b); }
static inline bn_node *bn_less(bn_node *a, bn_node *b) { return bn_binary(BN_LESS_FN, a, b); }
static inline bn_node *bn_at_most(bn_node *a, bn_node *b) { return bn_binary(BN_LESS_EQUAL_FN, a, b); }
static inline bn_node *bn_equal(bn_node *a, bn_node *b) { return bn_binary(BN_EQUAL_FN, a, b); }
static inline bn_node *bn_differs(bn_node *a, bn_node *b) { return bn_binary(BN_NOT_EQUAL_FN, a, b); }
static inline bn_node *bn_and(bn_node *a, bn_node *b) { return bn_binary(BN_AND_FN, a, b); }
static inline bn_node *bn_or(bn_node *a, bn_node *b) { return bn_binary(BN_OR_FN, a, b); }
static inline bn_node *bn_exp(bn_node *x) { return bn_unary(BN_EXP_FN, x); }
static inline bn_node *bn_log_of(bn_node *x) { return bn_unary(BN_LOG_FN, x); }
static inline bn_node *bn_sqrt(bn_node *x) { return bn_unary(BN_SQRT_FN, x); }
static inline bn_node *bn_abs(bn_node *x) { return bn_unary(BN_ABS_FN, x); }
static inline bn_node *bn_floor(bn_node *x) { return bn_unary(BN_FLOOR_FN, x); }

// A scalar of x's type.
bn_node *bn_like(const bn_node *x, double value);
// The size as a scalar of x's type.
bn_node *bn_size_like(const bn_node *x, bn_dim size);
// The least or greatest value of x's type: an infinity for reals.
bn_node *bn_extreme(const bn_node *x, bool greatest);
static inline bn_node *bn_not(bn_node *x) { return bn_binary(BN_XOR_FN, x, bn_like(x, 1)); }
static inline bn_node *bn_plus(bn_node *x, double value) { return value == 0 ? x : bn_add(x, bn_like(x, value)); }
static inline bn_node *bn_times(bn_node *x, double value) { return value == 1 ? x : bn_mul(x, bn_like(x, value)); }
static inline bn_node *bn_clamp(bn_node *x, bn_node *low, bn_node *high) { return bn_min(bn_max(x, low), high); }
// These leave `x` as it is if the other operand is NULL.
static inline bn_node *bn_add_optional(bn_node *x, bn_node *b) { return b ? bn_add(x, b) : x; }
static inline bn_node *bn_mul_optional(bn_node *x, bn_node *b) { return b ? bn_mul(x, b) : x; }
static inline bn_node *bn_and_optional(bn_node *x, bn_node *b) { return b ? bn_and(x, b) : x; }
// float32 in place of a 16-bit real.
static inline bn_node *bn_widen(bn_node *x) { return bn_is_half(x->type) ? bn_cast(x, BURNISH_FLOAT32) : x; }
// Rounds a real to the nearest value of an integer type.
bn_node *bn_saturate(bn_node *x, bn_dtype type);
// For a real `x`.
bn_node *bn_power(bn_node *x, double exponent);
// The remainder that has the sign of `b`.
bn_node *bn_modulo(bn_node *a, bn_node *b);

// ---- Reductions. The axes are bits, and stay in the result with size 1.

static inline uint32_t bn_axis_run(int first, int end) { return (1U << end) - (1U << first); }
static inline bn_node *bn_sum(bn_node *x, uint32_t axes) { return bn_reduce(BN_ADD_FN, x, axes); }
// Also drops the axes.
bn_node *bn_sum_away(bn_node *x, uint32_t axes);
bn_node *bn_mean(bn_node *x, uint32_t axes);
// (sum |x|^p)^(1/p)
bn_node *bn_p_norm(bn_node *x, uint32_t axes, double p);
// The position of the first or last greatest (BN_MAX_FN) or least (BN_MIN_FN) element. NaN beats any number.
bn_node *bn_position_of(bn_function function, bn_node *x, int axis, bool last);
bn_node *bn_softmax(bn_node *x, uint32_t axes);
bn_node *bn_log_softmax(bn_node *x, uint32_t axes);

// ---- Shapes

typedef struct {
  int rank;
  bn_dim dims[BN_MAX_RANK];
} bn_shape;

// These fail past the limit of rank.
void bn_push_dim(bn_shape *shape, bn_dim size);
void bn_push_dims(bn_shape *shape, const bn_dim *sizes, int count);
bn_shape bn_shape_of(const bn_node *x);
static inline bn_node *bn_reshape_to(bn_node *x, const bn_shape *shape) {
  return bn_reshape(x, shape->rank, shape->dims);
}
#define BN_RESHAPE(x, ...) bn_reshape(x, BN_COUNT(((bn_dim[]){__VA_ARGS__})), (bn_dim[]){__VA_ARGS__})
#define BN_PERMUTE(x, ...) bn_permute(x, (int[]){__VA_ARGS__})
const char *bn_format_dim(bn_dim size);
// The number of elements along axes [first, end).
bn_dim bn_extent(const bn_node *x, int first, int end);
// Replaces axes [first, end) with `count` others that hold the same elements.
bn_node *bn_regroup(bn_node *x, int first, int end, int count, const bn_dim *sizes);
// Joins axes [first, end) into one.
bn_node *bn_merge_axes(bn_node *x, int first, int end);
// Makes two axes of one, given the size of one or both of them; the other is NULL.
bn_node *bn_split_axis(bn_node *x, int axis, bn_dim outer, bn_dim inner);
bn_node *bn_drop_axes(bn_node *x, uint32_t axes);
// The bits are axes of the result.
bn_node *bn_insert_axes(bn_node *x, uint32_t axes);
bn_node *bn_move_axis(bn_node *x, int from, int to);
// Swaps the last two axes.
static inline bn_node *bn_transpose(bn_node *x) { return bn_move_axis(x, x->rank - 1, x->rank - 2); }
// Adds axes of size 1 at the end, so that x's first axis broadcasts along `axis` of a tensor of that rank. Accepts
// NULL.
bn_node *bn_align(bn_node *x, int axis, int rank);
// Broadcasts in one direction, to the shape of `model`.
static inline bn_node *bn_spread(bn_node *x, const bn_node *model) { return bn_broadcast(x, model->rank, model->dims); }
// Broadcasts in both directions.
bn_node *bn_expand(bn_node *x, int rank, const bn_dim *dims);
// 0, 1, ... along `axis` of a tensor of that rank.
bn_node *bn_positions(bn_dim count, bn_graph *graph, int axis, int rank);
// The same for one of x's axes.
static inline bn_node *bn_positions_in(const bn_node *x, int axis) {
  return bn_positions(x->dims[axis], x->graph, axis, x->rank);
}

// ---- Moving elements

// Element `index` of an axis, which is dropped.
bn_node *bn_pick(bn_node *x, int axis, int64_t index);
// Piece `index` of an axis that is cut into pieces of that size.
bn_node *bn_piece(bn_node *x, int axis, int64_t index, bn_dim size);
bn_node *bn_flip(bn_node *x, int axis);
bn_node *bn_join(bn_node *a, bn_node *b, int axis);
// Pads one axis; a NULL value stands for 0.
bn_node *bn_pad_axis(bn_node *x, int axis, bn_dim before, bn_dim after, bn_node *value);
// Repeats each element along an axis.
bn_node *bn_repeat(bn_node *x, int axis, bn_dim times);
// Joins along a new axis.
bn_node *bn_stack(int count, bn_node *const *parts, int axis);
// Appends a coordinate, on an axis of that size, to a row-major position, which may be NULL.
static inline bn_node *bn_extend_position(bn_node *position, bn_node *index, bn_dim size) {
  return position ? bn_add(bn_mul(position, bn_size_like(position, size)), index) : index;
}
// The nearest position on an axis of that size.
bn_node *bn_clamp_index(bn_node *index, bn_dim size);
// Replaces an axis with those of `indices`.
bn_node *bn_take(bn_node *x, bn_node *indices, int axis);
// The result has the shape of `indices`, which give the position along `axis`.
bn_node *bn_take_along(bn_node *x, bn_node *indices, int axis);
// The int64 position that an index stands for on an axis of that size. One out of range is a run-time error.
bn_node *bn_checked_index(bn_node *index, bn_dim size);
// Cuts an axis into parts of the given sizes or, if those are NULL, of `each` while that lasts.
void bn_cut(bn_node *x, int axis, int count, const bn_dim *sizes, bn_dim each, bn_node **parts);
// The positions at which a list of bools is true.
bn_node *bn_true_positions(bn_node *truths);
// Counts a negative position from the end of an axis of that size.
bn_dim bn_from_end(bn_dim position, bn_dim size);
// Reverses the first `lengths` elements along an axis. The lengths broadcast to `x`.
bn_node *bn_reverse_within(bn_node *x, int axis, bn_node *lengths);
// An element of a list, with rank 0. Where data decides only some of the list, the others are still known.
bn_node *bn_element(bn_node *list, int64_t index);
