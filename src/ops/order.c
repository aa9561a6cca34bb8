// Choosing elements by their order.
#include "ir/control.h"
#include "ops/operator.h"

static void top_k(bn_call *call) {
  bn_node *x = call->in[0];
  int axis = bn_axis_attribute(call, -1, x->rank);
  bn_dim k = call->in[1] ? bn_one_size(call, 1, 0) : bn_int(call->graph, bn_size_attribute(call, "k", 0, 0));
  BN_REQUIRE(bn_claim_at_most(k, x->dims[axis]), "k is %s, but axis %d of %s is shorter", bn_format_dim(k), axis,
             bn_describe(x));
  call->out[1] = bn_sort(x, axis, k, bn_flag_attribute(call, "largest", true));
  call->out[0] = bn_take_along(x, call->out[1], axis);
}

static bn_node *ascending(bn_node *list) { return bn_sort(list, 0, list->count, false); }

static void unique(bn_call *call) {
  bn_node *x = call->in[0];
  if (!bn_attribute(call, "axis", BURNISH_ATTRIBUTE_INTS)) x = bn_merge_axes(x, 0, x->rank);
  int axis = bn_axis_attribute(call, 0, x->rank);
  bn_dim length = x->dims[axis], one = bn_int(call->graph, 1);
  bn_node *rows = bn_merge_axes(bn_move_axis(x, axis, 0), 1, x->rank), *places = bn_iota(call->graph, length),
          *order = places;
  // The sort is stable, so sorting by each column from the last puts whole rows in order.
  for (int column = bn_step_count(rows->dims[1]) - 1; column >= 0; column--)
    order = bn_take(order, ascending(bn_take(bn_pick(rows, 1, column), order, 0)), 0);
  rows = bn_take(rows, order, 0);
  bn_node *changes = bn_differs(rows, bn_take(rows, bn_clamp_index(bn_plus(places, -1), length), 0));
  changes = bn_or(bn_drop_axes(bn_reduce(BN_ADD_FN, changes, 2), 2), bn_equal(places, bn_like(places, 0)));
  bn_node *starts = bn_true_positions(changes), *firsts = bn_take(order, starts, 0);
  bn_node *counts = bn_sub(bn_pad_axis(starts, 0, bn_dim_times(one, -1), one, bn_size_like(starts, length)), starts);
  bn_node *groups = bn_rearrange(order, bn_plus(bn_scan(BN_ADD_FN, bn_cast(changes, BURNISH_INT64), 0), -1), 0);
  if (!bn_flag_attribute(call, "sorted", true)) {
    bn_node *by_appearance = ascending(firsts);
    groups = bn_take(ascending(by_appearance), groups, 0);
    firsts = bn_take(firsts, by_appearance, 0);
    counts = bn_take(counts, by_appearance, 0);
  }
  call->out[0] = bn_take(x, firsts, axis);
  call->out[1] = firsts;
  call->out[2] = groups;
  call->out[3] = counts;
}

// The low and high corners of boxes, as [batch, classes, candidates] for each of two axes.
typedef struct {
  bn_node *low[2], *high[2];
} corners;

static corners read_corners(bn_node *boxes, bn_node *candidates, bool centred) {
  corners c;
  for (int i = 0; i < 2; i++) {
    bn_node *a = bn_gather(bn_pick(boxes, 2, i), 3, candidates->dims, (int[]){0, -1}, &candidates);
    bn_node *b = bn_gather(bn_pick(boxes, 2, 2 + i), 3, candidates->dims, (int[]){0, -1}, &candidates);
    c.low[i] = centred ? bn_sub(a, bn_times(b, 0.5)) : bn_min(a, b);
    c.high[i] = centred ? bn_add(a, bn_times(b, 0.5)) : bn_max(a, b);
  }
  return c;
}

static bn_node *area(const corners *c) {
  bn_node *zero = bn_like(c->low[0], 0);
  return bn_mul(bn_max(bn_sub(c->high[0], c->low[0]), zero), bn_max(bn_sub(c->high[1], c->low[1]), zero));
}

// Every box's intersection over union with the chosen one of its class.
static bn_node *overlap(const corners *all, bn_node *chosen) {
  corners best, common;
  for (int i = 0; i < 2; i++) {
    best.low[i] = bn_take_along(all->low[i], chosen, 2);
    best.high[i] = bn_take_along(all->high[i], chosen, 2);
    common.low[i] = bn_max(all->low[i], best.low[i]);
    common.high[i] = bn_min(all->high[i], best.high[i]);
  }
  return bn_div(area(&common), bn_sub(bn_add(area(all), area(&best)), area(&common)));
}

typedef struct {
  corners boxes;
  bn_node *wanted, *limit;
} suppression;

enum { GOING, KEPT, SCORES };

static bn_node *goes_on(const suppression *s, bn_node **carried) {
  bn_node *best = bn_drop_axes(bn_reduce(BN_MAX_FN, carried[SCORES], 7), 7);
  return bn_and(bn_less(bn_extreme(best, false), best), bn_less(carried[KEPT], s->wanted));
}

// Takes the best box that is left in every class, or -1, and drops those that overlap it.
static void keep_best(void *user, bn_node **carried, bn_node **picks) {
  const suppression *s = user;
  bn_node *scores = carried[SCORES], *gone = bn_extreme(scores, false),
          *best = bn_position_of(BN_MAX_FN, scores, 2, false);
  *picks = bn_drop_axes(bn_select(bn_less(gone, bn_reduce(BN_MAX_FN, scores, 4)), best, bn_like(best, -1)), 4);
  bn_node *dropped = bn_or(bn_equal(bn_positions_in(scores, 2), best), bn_less(s->limit, overlap(&s->boxes, best)));
  carried[SCORES] = bn_select(dropped, gone, scores);
  carried[KEPT] = bn_plus(carried[KEPT], 1);
  carried[GOING] = goes_on(s, carried);
}

static void suppress(bn_call *call) {
  for (int i = 0; i < 2; i++) bn_require_rank(call, i, 3, 3);
  bn_node **in = call->in, *scores = in[1], *gone = bn_extreme(scores, false), *table;
  bn_require_size(in[0]->dims[2], bn_int(call->graph, 4), "the number of coordinates in a box");
  bn_require_size(in[0]->dims[1], scores->dims[2], "the number of boxes");
  // Few boxes pass the threshold, so the turns look only at as many as any class has.
  bn_node *passes = bn_less(in[4] ? bn_scalar_input(call, 4) : gone, scores);
  bn_node *counts = bn_sum(bn_cast(passes, BURNISH_INT64), 4);
  bn_dim most = bn_as_dims(bn_max(bn_reduce(BN_MAX_FN, counts, 3), bn_like(counts, 0)), 0, BN_MAX_ELEMENTS)[0];
  scores = bn_select(passes, scores, gone);
  bn_node *candidates = bn_sort(scores, 2, most, true);
  bn_node *carried[3] = {[KEPT] = bn_integer(call->graph, BURNISH_INT64, 0)};
  suppression s = {read_corners(in[0], candidates, bn_flag_attribute(call, "center_point_box", false)),
                   in[2] ? bn_cast(bn_scalar_input(call, 2), BURNISH_INT64) : carried[KEPT],
                   in[3] ? bn_scalar_input(call, 3) : bn_like(scores, 0)};
  carried[SCORES] = bn_take_along(scores, candidates, 2);
  carried[GOING] = goes_on(&s, carried);
  bn_loop(keep_best, &s, BN_COUNT(carried), carried, 1, &table);
  table = BN_PERMUTE(table, 1, 2, 0);
  bn_node *kept = bn_true_positions(bn_merge_axes(bn_at_most(bn_like(table, 0), table), 0, 3));
  bn_node *columns[] = {bn_positions_in(table, 0), bn_positions_in(table, 1), bn_take_along(candidates, table, 2)};
  for (int i = 0; i < 3; i++) columns[i] = bn_take(bn_merge_axes(bn_spread(columns[i], table), 0, 3), kept, 0);
  call->out[0] = bn_stack(3, columns, 1);
}

const bn_operator bn_order_operators[] = {
    {"NonMaxSuppression", 10,
     "boxes:real scores:boxes max_output_boxes_per_class?:integer iou_threshold?:boxes score_threshold?:boxes", 1,
     "center_point_box", suppress, 0, BN_WIDE},
    {"TopK", 1, "X:number", 2, "k! axis", top_k},
    {"TopK", 10, "X:number K:integer", 2, "axis largest sorted", top_k},
    {"Unique", 11, "X:any", 4, "axis sorted", unique},
    {0},
};
