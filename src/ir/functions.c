#include "ir/functions.h"

#include <stddef.h>

#define COMMON(name, arity, gives_bool, real, integer) {#name, arity, gives_bool, #real, #integer},
#define REAL(name, arity, gives_bool, real) {#name, arity, gives_bool, #real, NULL},
#define INTEGER(name, arity, gives_bool, integer) {#name, arity, gives_bool, NULL, #integer},

const bn_function_info bn_functions[BN_FUNCTION_COUNT] = {BN_COMMON_FUNCTIONS(COMMON) BN_REAL_FUNCTIONS(REAL)
                                                              BN_INTEGER_FUNCTIONS(INTEGER)};
