// Cuts the columns of a domain where guards change, as those of a concatenation or of padding do, and gives each
// piece only the steps that it needs.

#include "cpu/program.h"

// A program with more cuts, or with pieces narrower than this on average, tests its guards as it goes.
#define MAX_CUTS 40
#define MIN_WIDTH 8

// What a step is known to be, where it is not just the same as another step.
enum { ALWAYS = -1, NEVER = -2 };

// Whether the step is an INSIDE that only the column decides. If so, it holds within [*first, *end).
static bool is_cut(const bn_bound_code *bound, int index, int64_t *first, int64_t *end) {
  const bn_operation *step = &bound->code->steps[index];
  const bn_position *at = &bound->positions[index];
  if (!step->passes || step->is.opcode != BN_INSIDE || step->is.args[0] >= 0) return false;
  for (int axis = 1; axis < bound->rank; axis++) {
    if (at->strides[axis] != (axis == bound->column_axis)) return false;
  }
  *first = -at->offset;
  *end = at->limit - at->offset;
  return true;
}

// The first cut after `column`, or the end of the axis.
static int64_t next_cut(const bn_bound_code *bound, int64_t column) {
  int64_t next = bound->extents[bound->column_axis], first, end;
  for (int i = 0; i < bound->code->count; i++) {
    if (!is_cut(bound, i, &first, &end)) continue;
    if (first > column) next = BN_MIN(next, first);
    if (end > column) next = BN_MIN(next, end);
  }
  return next;
}

static void make_literal(bn_operation *step, bool mask) {
  step->is = (bn_instruction){BN_LITERAL, step->is.type, {-1, -1, -1}, -1};
  step->literal = (bn_scalar){.integer = mask ? -1 : 0};
}

static bool is_select(const bn_operation *step) {
  return step->is.opcode == BN_APPLY && step->is.function == BN_SELECT_FN;
}

// Settles the cuts' guards at `column`, and has each step's users read the step that it is the same as.
static void settle_guards(const bn_bound_code *bound, bn_operation *steps, int *same_as, int64_t column) {
  for (int i = 0; i < bound->code->count; i++) {
    bn_instruction *is = &steps[i].is;
    int64_t first = 0, end = 0;
    bool cut = is_cut(bound, i, &first, &end);
    int guard = is->guard < 0 ? ALWAYS : same_as[is->guard];
    same_as[i] = i;
    if (is_select(&steps[i])) {
      int condition = same_as[is->args[0]];
      if (condition < 0) same_as[i] = same_as[is->args[condition == ALWAYS ? 1 : 2]];
      if (condition < 0 && same_as[i] < 0) make_literal(&steps[i], same_as[i] == ALWAYS);
    } else if (is->opcode == BN_INSIDE && (cut || guard == NEVER)) {
      same_as[i] = cut && column >= first && column < end ? guard : NEVER;
      if (same_as[i] < 0) make_literal(&steps[i], same_as[i] == ALWAYS);
    } else if (guard == NEVER && is->opcode == BN_LOAD) {
      make_literal(&steps[i], false);
    }
    for (int a = 0; a < 3; a++) {
      if (is->args[a] >= 0 && same_as[is->args[a]] >= 0) is->args[a] = same_as[is->args[a]];
    }
    if (is->guard >= 0 && guard != NEVER) is->guard = guard;
  }
}

// A FOLD over a padded window becomes one with a guard, which reads the rows that exist where they lie.
static void guard_fold(const bn_bound_code *bound, bn_operation *steps, bn_operation *fold) {
  int value = fold->is.args[0], guard = steps[value].is.guard;
  bn_scalar padding = {0};
  if (is_select(&steps[value])) {
    const bn_operation *other = &steps[steps[value].is.args[2]];
    if (other->is.opcode != BN_LITERAL) return;
    padding = other->literal;
    guard = steps[value].is.args[0];
    while (is_select(&steps[value]) && steps[value].is.args[0] == guard) value = steps[value].is.args[1];
  }
  const bn_instruction *load = &steps[value].is;
  if (load->opcode != BN_LOAD || guard < 0 || load->guard != guard || load->args[0] >= 0 ||
      load->buffer->type != BURNISH_FLOAT32 || bound->positions[value].strides[bound->column_axis] != 1 ||
      padding.mask != fold->literal.mask || steps[value].uses != 1)
    return;
  for (int i = guard; i >= 0; i = steps[i].is.guard) {
    if (steps[i].is.opcode != BN_INSIDE || steps[i].is.args[0] >= 0 || bound->positions[i].strides[bound->column_axis])
      return;
  }
  for (int i = fold->is.args[0]; i != value; i = steps[i].is.args[1]) {
    if (steps[i].uses != 1) return;
  }
  steps[value].is.guard = -1;
  fold->is.args[0] = value;
  fold->is.guard = guard;
}

static bn_piece make_piece(const bn_bound_code *bound, bn_arena *arena, bn_arena *temporary, int64_t first, int64_t end,
                           bool settled) {
  bn_code code = *bound->code;
  code.steps = bn_duplicate(temporary, code.steps, code.count * sizeof *code.steps);
  if (settled) settle_guards(bound, code.steps, BN_NEW(temporary, int, code.count), first);
  bn_plan_code(&code, temporary);
  for (bn_operation *step = code.steps; step < code.steps + code.count; step++) {
    bool by_taps = !(bound->reduced >> bound->row_axis & 1) && !(bound->reduced >> bound->column_axis & 1);
    if (step->passes && step->is.opcode == BN_FOLD && by_taps) guard_fold(bound, code.steps, step);
  }
  bn_plan_code(&code, temporary);
  if (code.slots > bound->code->slots) code = *bound->code;  // a guard that lives longer could need more room
  bn_piece piece = {first, end};
  for (int i = 0; i < code.count; i++) piece.count += code.steps[i].passes != 0;
  bn_operation *kept = BN_NEW(arena, bn_operation, piece.count);
  piece.steps = kept;

  for (int i = 0; i < code.count; i++) {
    if (code.steps[i].passes) *kept++ = code.steps[i];
  }
  return piece;
}

void bn_cut_pieces(bn_bound_code *bound, bn_arena *arena) {
  int64_t columns = bound->extents[bound->column_axis], cuts[MAX_CUTS + 1] = {0};
  int count = 0;
  for (; count < MAX_CUTS && cuts[count] < columns; count++) cuts[count + 1] = next_cut(bound, cuts[count]);
  bool settled = count && cuts[count] == columns && columns >= (int64_t)count * MIN_WIDTH &&
                 !(bound->reduced >> bound->column_axis & 1);
  if (!settled) cuts[count = 1] = columns;
  bound->piece_count = count;
  bound->pieces = BN_NEW(arena, bn_piece, count);
  bn_arena *temporary = bn_arena_create(arena);
  for (int i = 0; i < count; i++) bound->pieces[i] = make_piece(bound, arena, temporary, cuts[i], cuts[i + 1], settled);
  bn_arena_free(temporary);
}
