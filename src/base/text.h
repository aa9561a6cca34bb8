// Strings in an arena.
#pragma once

#include <stdint.h>

#include "base/arena.h"

// Start one as {.arena = arena}. After the first append, `chars` is a terminated string.
typedef struct {
  bn_arena *arena;
  char *chars;
  size_t length, capacity;
} bn_text;

void bn_append(bn_text *text, const char *format, ...) BN_PRINTF(2);
char *bn_format(bn_arena *arena, const char *format, ...) BN_PRINTF(2);
// As in "[2, 3]", with "?" for a negative size.
char *bn_format_shape(bn_arena *arena, int rank, const int64_t *shape);
