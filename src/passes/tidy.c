// Puts a freshly written program into the form that back ends are promised.
#include <string.h>

#include "passes/fuse.h"

static int *references(bn_instruction *code, int which) { return which < 3 ? &code->args[which] : &code->guard; }

void bn_tidy_program(bn_arena *arena, bn_program *program) {
  int *places = BN_NEW(arena, int, program->count), count = 0;  // first 1 for what is alive, then the new index
  places[program->count - 1] = 1;
  for (int i = program->count - 1; i >= 0; i--) {
    count += places[i];
    for (int which = 0; places[i] && which < 4; which++) {
      const int used = *references(&program->code[i], which);
      if (used >= 0) places[used] = 1;
    }
  }
  bn_instruction *kept = BN_NEW(arena, bn_instruction, count), *code = kept;
  for (int i = 0; i < program->count; i++) {
    if (!places[i]) continue;
    places[i] = (int)(code - kept);
    *code = program->code[i];
    code->axes = code->opcode == BN_PRODUCT ? (1U << program->rank) - 1 : bn_affine_axes(program->rank, &code->at);
    code->phase = 0;
    for (int which = 0; which < 4; which++) {
      int *used = references(code, which);
      if (*used < 0) continue;
      *used = places[*used];
      code->axes |= kept[*used].axes;
      code->phase = BN_MAX(code->phase, kept[*used].phase);
    }
    if (code->opcode == BN_FOLD) code->axes &= ~program->reduced;
    code->phase += code->opcode == BN_FOLD;
    code++;
  }
  program->code = kept;
  program->count = count;
}

static void reorder(bn_dim *values, const int *order, int rank, bn_dim fresh) {
  bn_dim old[BN_MAX_RANK];
  memcpy(old, values, sizeof old);
  for (int axis = 0; axis < BN_MAX_RANK; axis++)
    values[axis] = axis >= rank ? NULL : order[axis] < 0 ? fresh : old[order[axis]];
}

void bn_reorder_axes(bn_program *program, const int *order, int rank) {
  bn_dims *dims = program->code[program->count - 1].at.offset->owner;
  uint32_t reduced = 0;
  for (int axis = 0; axis < rank; axis++)
    reduced |= order[axis] < 0 ? 0 : (program->reduced >> order[axis] & 1) << axis;
  reorder(program->extents, order, rank, bn_dim_of(dims, 1));
  for (bn_instruction *code = program->code; code < program->code + program->count; code++) {
    if (code->at.offset) reorder(code->at.strides, order, rank, bn_dim_of(dims, 0));
  }
  program->rank = rank;
  program->reduced = reduced;
}

static bool continues_outer_axis(const bn_program *program, int axis) {
  if ((program->reduced >> axis & 1) != (program->reduced >> (axis - 1) & 1)) return false;
  for (const bn_instruction *code = program->code; code < program->code + program->count; code++) {
    const bn_dim *strides = code->at.strides;
    if (code->at.offset && strides[axis - 1] != bn_dim_mul(strides[axis], program->extents[axis])) return false;
  }
  return true;
}

void bn_merge_program_axes(bn_program *program, int kept_apart) {
  for (int axis = program->rank - 1; axis > 0; axis--) {
    if (axis == kept_apart || !continues_outer_axis(program, axis)) continue;
    int order[BN_MAX_RANK];
    for (int i = 0; i < program->rank - 1; i++) order[i] = i + (i >= axis - 1);
    program->extents[axis] = bn_dim_mul(program->extents[axis - 1], program->extents[axis]);
    bn_reorder_axes(program, order, program->rank - 1);
  }
}
