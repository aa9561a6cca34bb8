#include "cuda/values.h"

#include <math.h>

static const bn_value unknown = {-0x1p63, 0x1p63, 1};

static bn_value settled(bn_value value) {
  if (!(value.min >= unknown.min && value.max <= unknown.max)) value.min = unknown.min, value.max = unknown.max;
  value.small = value.min > INT32_MIN && value.max < INT32_MAX;
  return value;
}

static bn_value sum(bn_value a, bn_value b) {
  return settled((bn_value){a.min + b.min, a.max + b.max, BN_MIN(a.multiple, b.multiple)});
}

static bn_value product(bn_value a, bn_value b) {
  double corners[] = {a.min * b.min, a.min * b.max, a.max * b.min, a.max * b.max};
  return settled((bn_value){fmin(fmin(corners[0], corners[1]), fmin(corners[2], corners[3])),
                            fmax(fmax(corners[0], corners[1]), fmax(corners[2], corners[3])),
                            BN_MIN(16, a.multiple * b.multiple)});
}

static bn_value either(bn_value a, bn_value b) {
  return settled((bn_value){fmin(a.min, b.min), fmax(a.max, b.max), BN_MIN(a.multiple, b.multiple)});
}

static bn_value of_dim(bn_dim dim) {
  return settled((bn_value){(double)dim->min, (double)dim->max, bn_power_dividing(dim, 16)});
}

bn_value bn_position_range(const bn_program *program, const bn_value *values, const bn_instruction *instruction) {
  bn_value range = of_dim(instruction->at.offset);
  for (int axis = 0; axis < program->rank; axis++) {
    bn_value index = {0, fmax(0, (double)program->extents[axis]->max - 1), 1};
    range = sum(range, product(index, of_dim(instruction->at.strides[axis])));
  }
  return instruction->args[0] >= 0 && instruction->opcode != BN_STORE ? sum(range, values[instruction->args[0]])
                                                                      : range;
}

static bn_value applied_range(const bn_value *values, const bn_instruction *instruction) {
  bn_value a = values[instruction->args[0]], b = instruction->args[1] >= 0 ? values[instruction->args[1]] : unknown;
  switch (instruction->function) {
    case BN_COPY_FN: return a;
    case BN_ADD_FN: return sum(a, b);
    case BN_SUB_FN: return sum(a, (bn_value){-b.max, -b.min, b.multiple});
    case BN_MUL_FN: return product(a, b);
    case BN_MAX_FN:
    case BN_MIN_FN: return either(a, b);
    case BN_SELECT_FN: return either(b, values[instruction->args[2]]);
    case BN_DIV_FN:
    case BN_REM_FN: return b.min >= 0 ? either(a, (bn_value){0, 0, 1}) : unknown;
    default: return unknown;
  }
}

static bn_value integer_range(const bn_program *program, const bn_value *values, const bn_instruction *instruction) {
  int64_t bits = instruction->integer | 16;
  switch (instruction->opcode) {
    case BN_LITERAL:
      return settled((bn_value){(double)instruction->integer, (double)instruction->integer, (int)(bits & -bits)});
    case BN_INDEX: return bn_position_range(program, values, instruction);
    case BN_CHECK: return settled((bn_value){0, (double)instruction->limit->max, 1});
    case BN_APPLY: return applied_range(values, instruction);
    default: return unknown;
  }
}

static bool is_smooth(const bn_instruction *instruction) {
  if (instruction->type != BURNISH_FLOAT32) return false;
  if (instruction->opcode == BN_FOLD) return true;
  if (instruction->opcode == BN_CONVERT) return bn_is_float(instruction->via);
  bn_function function = instruction->function;
  return instruction->opcode == BN_APPLY && function != BN_FLOOR_FN && function != BN_CEIL_FN &&
         function != BN_ROUND_FN && function != BN_REM_FN && function != BN_SIN_FN && function != BN_COS_FN &&
         function != BN_TAN_FN && function != BN_POW_FN;
}

static bool adds_constant(const bn_program *program, const bn_instruction *instruction) {
  if (instruction->opcode != BN_APPLY || instruction->function != BN_ADD_FN) return false;
  for (int i = 0; i < 2; i++) {
    const bn_instruction *operand = &program->code[instruction->args[i]];
    if (operand->opcode == BN_LITERAL && fabs(operand->real) >= 0.5) return true;
  }
  return false;
}

bn_value *bn_analyze_values(bn_arena *arena, const bn_group *group) {
  const bn_program *program = &group->program;
  bn_value *values = BN_NEW(arena, bn_value, program->count);
  bool narrow =
      bn_is_half(group->result->type) || (group->operand_count && bn_is_half(group->operands[0].buffer->type));
  for (int i = 0; i < program->count; i++) {
    const bn_instruction *instruction = &program->code[i];
    values[i] = instruction->type == BURNISH_INT64 ? integer_range(program, values, instruction) : unknown;
    values[i].rough = narrow && bn_is_float(group->result->type);
    values[i].offset = true;
  }
  for (int i = program->count - 1; i >= 0; i--) {
    const bn_instruction *user = &program->code[i];
    for (int j = 0; j < 3; j++) {
      if (user->args[j] < 0) continue;
      values[user->args[j]].rough &= values[i].rough && (user->opcode == BN_STORE || is_smooth(user));
      values[user->args[j]].offset &= adds_constant(program, user);
    }
  }
  return values;
}
