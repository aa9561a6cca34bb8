// cmocka, and what the C tests share.
#pragma once

#include <setjmp.h>
#include <stdarg.h>
#include <stddef.h>
#include <stdint.h>
#include <string.h>

#include <cmocka.h>

#include "burnish.h"

static inline void expect_success(burnish_status status) {
  if (!status) return;
  fail_msg("%s", burnish_status_message(status));
  __builtin_unreachable();  // cmocka jumps out of the test, but does not declare that
}

static inline void expect_failure(burnish_status status, burnish_code code, const char *cause) {
  if (burnish_status_code(status) != code || !strstr(burnish_status_message(status), cause)) {
    fail_msg("expected code %d and '%s', got %d: %s", code, cause, burnish_status_code(status),
             burnish_status_message(status));
  }
  burnish_status_free(status);
}

// A seeded number from `least` to `most`.
static inline int64_t draw(uint64_t *seed, int64_t least, int64_t most) {
  *seed = *seed * 6364136223846793005U + 1442695040888963407U;
  return least + (int64_t)((*seed >> 33) % (uint64_t)(most - least + 1));
}

// Defines a test whose body has an `arena` and may fail as the library does.
#define ARENA_TEST(name)                                                                    \
  static void name##_body(bn_arena *arena, void *state);                                    \
  static void name(void **state) { expect_success(bn_try_with_arena(name##_body, state)); } \
  static void name##_body(bn_arena *arena, __attribute__((unused)) void *state)
