// Failure inside the library unwinds to the nearest bn_try, which turns it into a status. Nothing leaks on the way
// because every resource belongs to an arena (see bn_defer). Take a lock outside a bn_try, never inside one.
#pragma once

#include <stdbool.h>

#include "burnish.h"

#define BN_PRINTF(format_index) __attribute__((format(printf, format_index, (format_index) + 1)))

// Runs body(argument) and returns its failure, or NULL. Each thread has its own chain of these.
burnish_status bn_try(void (*body)(void *argument), void *argument);
_Noreturn void bn_fail(burnish_code code, const char *format, ...) BN_PRINTF(2);
// Fails with `status` unless it is NULL.
void bn_raise(burnish_status status);

burnish_status bn_status(burnish_code code, const char *format, ...) BN_PRINTF(2);
// Consumes `status` and gives one whose message begins "<prefix>: ". NULL stays NULL.
burnish_status bn_status_prefix(burnish_status status, const char *format, ...) BN_PRINTF(2);

// For our own bugs only. It fails like any other error, since the library never aborts.
#define BN_ASSERT(condition) \
  ((condition) ? (void)0 : bn_fail(BURNISH_INTERNAL, "internal error in %s: expected %s", __func__, #condition))
