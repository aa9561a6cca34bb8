// What can be proved about a program's values, which lets the generated code be cheaper.
#pragma once

#include "cuda/program.h"

struct bn_value {
  double min, max;  // of an integer
  int multiple;     // a power of two, up to 16, that divides an integer
  bool small;       // an int64 that always fits an int
  bool rough;       // it flows smoothly into a result of 16 bits' accuracy, so its last bits do not matter
  bool offset;      // every use adds a constant of size 1/2 or more, so only its absolute error matters
};

bn_value *bn_analyze_values(bn_arena *arena, const bn_group *group);
// The range of the instruction's position.
bn_value bn_position_range(const bn_program *program, const bn_value *values, const bn_instruction *instruction);
