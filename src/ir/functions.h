// The one table of scalar functions. Each row is X(NAME, arity, gives_bool, expression...), where an expression is
// C over `a`, `b` and `c` of type `T` that is valid both with <tgmath.h> and in CUDA C++. A back end expands or
// stringifies these, and may substitute a faster form that is as accurate. Signed integers wrap, and nothing traps.
#pragma once

#include <stdbool.h>

// clang-format off
// For every type: the expression for reals, then the one for integers. SELECT's `a` is a bool.
#define BN_COMMON_FUNCTIONS(X)                                                                                  \
  X(COPY,       1, false, a, a)                                                                                 \
  X(NEG,        1, false, -a, -a)                                                                               \
  X(ABS,        1, false, fabs(a), a > 0 ? a : -a)                                                              \
  X(ADD,        2, false, a + b, a + b)                                                                         \
  X(SUB,        2, false, a - b, a - b)                                                                         \
  X(MUL,        2, false, a * b, a * b)                                                                         \
  X(DIV,        2, false, a / b, b == 0 ? 0 : (T)-1 < (T)1 && b == (T)-1 ? -a : a / b)                          \
  X(REM,        2, false, fmod(a, b), b == 0 || ((T)-1 < (T)1 && b == (T)-1) ? 0 : a % b)                       \
  X(MAX,        2, false, a > b || a != a ? a : b, a > b ? a : b)                                               \
  X(MIN,        2, false, a < b || a != a ? a : b, a < b ? a : b)                                               \
  X(EQUAL,      2, true,  a == b, a == b)                                                                       \
  X(NOT_EQUAL,  2, true,  a != b, a != b)                                                                       \
  X(LESS,       2, true,  a < b, a < b)                                                                         \
  X(LESS_EQUAL, 2, true,  a <= b, a <= b)                                                                       \
  X(SELECT,     3, false, a ? b : c, a ? b : c)

#define BN_REAL_FUNCTIONS(X)                      \
  X(SQRT,    1, false, sqrt(a))                   \
  X(EXP,     1, false, exp(a))                    \
  X(EXPM1,   1, false, expm1(a))                  \
  X(LOG,     1, false, log(a))                    \
  X(LOG1P,   1, false, log1p(a))                  \
  X(SIGMOID, 1, false, (T)1 / ((T)1 + exp(-a)))   \
  X(ERF,     1, false, erf(a))                    \
  X(TANH,    1, false, tanh(a))                   \
  X(SIN,     1, false, sin(a))                    \
  X(COS,     1, false, cos(a))                    \
  X(TAN,     1, false, tan(a))                    \
  X(ASIN,    1, false, asin(a))                   \
  X(ACOS,    1, false, acos(a))                   \
  X(ATAN,    1, false, atan(a))                   \
  X(SINH,    1, false, sinh(a))                   \
  X(COSH,    1, false, cosh(a))                   \
  X(ASINH,   1, false, asinh(a))                  \
  X(ACOSH,   1, false, acosh(a))                  \
  X(ATANH,   1, false, atanh(a))                  \
  X(FLOOR,   1, false, floor(a))                  \
  X(CEIL,    1, false, ceil(a))                   \
  X(ROUND,   1, false, rint(a))                   \
  X(POW,     2, false, pow(a, b))                 \
  X(ATAN2,   2, false, atan2(a, b))

// AND, OR and XOR also take bools.
#define BN_INTEGER_FUNCTIONS(X)                                                             \
  X(AND,         2, false, a & b)                                                           \
  X(OR,          2, false, a | b)                                                           \
  X(XOR,         2, false, a ^ b)                                                           \
  X(SHIFT_LEFT,  2, false, (unsigned long long)b < 64 ? (T)((unsigned long long)a << b) : 0) \
  X(SHIFT_RIGHT, 2, false, (unsigned long long)b < 64 ? a >> b : a >> 63 >> 1)
// clang-format on

#define BN_FUNCTIONS(X) BN_COMMON_FUNCTIONS(X) BN_REAL_FUNCTIONS(X) BN_INTEGER_FUNCTIONS(X)

#define BN_FUNCTION_ID(name, ...) BN_##name##_FN,
typedef enum { BN_FUNCTIONS(BN_FUNCTION_ID) BN_FUNCTION_COUNT } bn_function;

typedef struct {
  const char *name;
  int arity;
  bool gives_bool;
  const char *real, *integer;  // the expressions as text; NULL where the function does not apply
} bn_function_info;

extern const bn_function_info bn_functions[BN_FUNCTION_COUNT];
