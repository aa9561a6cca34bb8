// Writes a bn_program as CUDA C++. A thread computes `lanes` neighbouring points along the last axis, and may do so
// for several items, which differ along `item_axes`. A value is an array only along what it varies with.
// The code expects the point in i0, i1, ...; each of those that is an item axis is an array.
#pragma once

#include "cuda/kernel.h"

typedef struct bn_value bn_value;

typedef struct {
  bn_cuda_kernel *kernel;
  const bn_group *group;
  const bn_program *program;
  int lanes, items;
  uint32_t item_axes;
  bn_value *values;
} bn_emitter;

// When a load can be issued: before the previous kernel has finished, or after that but before any arithmetic.
typedef enum { BN_CONSTANT_FETCH, BN_EARLY_FETCH, BN_NO_FETCH } bn_fetch;

bn_emitter bn_emitter_create(bn_cuda_kernel *kernel, const bn_group *group, int lanes, int items, uint32_t item_axes);
bn_fetch bn_fetch_of(const bn_instruction *instruction);
// The axes that the instruction varies along; for the STORE, its position's too.
uint32_t bn_axes_of(const bn_program *program, int index);
// The most lanes, up to 16 bytes of the narrowest real, that divide the last axis.
int bn_widest_lanes(const bn_program *program);

// An instruction's value for item `t` and lane `j`.
const char *bn_value_of(const bn_emitter *emitter, int index);
const char *bn_value_type(const bn_emitter *emitter, int index);
const char *bn_literal_source(bn_arena *arena, const bn_instruction *literal);
// `function` of the variables `a`, `b` and `c`, with `T` naming their type.
const char *bn_function_source(bn_function function, bn_dtype type);

void bn_emit_declaration(bn_emitter *emitter, int index);
// Declares and computes anything but a FOLD or the STORE.
void bn_emit(bn_emitter *emitter, int index);
// `condition` may use `t`.
void bn_emit_store(bn_emitter *emitter, const char *condition);
// Sets the index of each of `axes` from the row-major position `flat`, which counts the last axis in whole vectors.
void bn_emit_point(bn_emitter *emitter, uint32_t axes, const char *flat);

// Writes `struct name`, which runs a program without FOLDs at one row and `lanes` columns, in three steps:
//   fetch_constants(p, row, column), then after the previous kernel fetch(p, row, column), and
//   finish(p, row, column, products, live), or with `keeps_result` finish(p, row, column, products, results).
// prefetch_constants(p, row, column) only brings the constants into the cache.
void bn_emit_stages(bn_cuda_kernel *kernel, const bn_group *group, const char *name, int lanes, bool keeps_result);
// The bytes that such a struct fetches for each lane in one of the steps.
int bn_fetched_bytes(const bn_program *program, bn_fetch fetch);
// Whether the result lists the domain in row-major order.
bool bn_stores_in_order(const bn_program *program);
// About how many instructions the program takes for each point.
int bn_program_cost(const bn_program *program);
