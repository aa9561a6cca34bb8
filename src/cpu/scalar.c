// The table of scalar functions, expanded into loops over tiles for each type of value.
#include <tgmath.h>

#include "cpu/elements.h"

#define ARGUMENT(type, index) ((const type *)args[index].data)[row * args[index].row + column * args[index].column]

// Only SELECT has three arguments, and its first is a bool.
#define DEFINE_LOOP(suffix, type, name, arity, gives_bool, expression)                                     \
  static void name##_##suffix(bn_tile out, const bn_tile *args, int64_t rows, int64_t columns) {           \
    typedef type T;                                                                                        \
    for (int64_t row = 0; row < rows; row++) {                                                             \
      for (int64_t column = 0; column < columns; column++) {                                               \
        T a = (arity) == 3 ? (T)ARGUMENT(int32_t, 0) : ARGUMENT(T, 0);                                     \
        T b = (arity) > 1 ? ARGUMENT(T, 1) : 0, c = (arity) > 2 ? ARGUMENT(T, 2) : 0, y = (T)(expression); \
        (void)b, (void)c;                                                                                  \
        if (gives_bool)                                                                                    \
          ((int32_t *)out.data)[row * out.row + column] = y != 0 ? -1 : 0;                                 \
        else                                                                                               \
          ((T *)out.data)[row * out.row + column] = y;                                                     \
      }                                                                                                    \
    }                                                                                                      \
  }

#define DEFINE_FLOAT(...) DEFINE_LOOP(float, float, __VA_ARGS__)
#define DEFINE_DOUBLE(...) DEFINE_LOOP(double, double, __VA_ARGS__)
#define DEFINE_REAL(...) DEFINE_FLOAT(__VA_ARGS__) DEFINE_DOUBLE(__VA_ARGS__)
#define DEFINE_INTEGER(...) DEFINE_LOOP(signed, int64_t, __VA_ARGS__) DEFINE_LOOP(unsigned, uint64_t, __VA_ARGS__)
#define DEFINE_COMMON(name, arity, gives_bool, real, integer) \
  DEFINE_REAL(name, arity, gives_bool, real) DEFINE_INTEGER(name, arity, gives_bool, integer)
BN_COMMON_FUNCTIONS(DEFINE_COMMON)
BN_REAL_FUNCTIONS(DEFINE_REAL)
BN_INTEGER_FUNCTIONS(DEFINE_INTEGER)

bn_tile_function bn_function_for(const bn_isa *isa, bn_function function, bn_dtype type) {
#define LIST_COMMON(name, ...) {name##_float, name##_double, name##_signed, name##_unsigned},
#define LIST_REAL(name, ...) {name##_float, name##_double},
#define LIST_INTEGER(name, ...) {NULL, NULL, name##_signed, name##_unsigned},
  static const struct {
    bn_tile_function float32, float64, int64, uint64;
  } loops[] = {BN_COMMON_FUNCTIONS(LIST_COMMON) BN_REAL_FUNCTIONS(LIST_REAL) BN_INTEGER_FUNCTIONS(LIST_INTEGER)};
  switch (type) {
    case BURNISH_FLOAT64: return loops[function].float64;
    case BURNISH_INT64: return loops[function].int64;
    case BURNISH_UINT64: return loops[function].uint64;
    default: return isa->functions[function] ? isa->functions[function] : loops[function].float32;
  }
}

// Float32 is folded in double, which keeps a long sum accurate.
#define FOLD(type, wide)                                                    \
  for (int64_t i = 0; i < count; i++) {                                     \
    wide a = ((type *)out)[i];                                              \
    for (int64_t j = 0; j < length; j++) {                                  \
      wide b = ((const type *)x)[i * kept + j * folded];                    \
      if (function == BN_ADD_FN)                                            \
        a += b;                                                             \
      else if (function == BN_MUL_FN)                                       \
        a *= b;                                                             \
      else if ((function == BN_MAX_FN ? b > a : b < a) || isnan((double)b)) \
        a = b;                                                              \
    }                                                                       \
    ((type *)out)[i] = (type)a;                                             \
  }

void bn_fold_values(bn_function function, bn_dtype type, void *out, const void *x, int64_t kept, int64_t folded,
                    int64_t count, int64_t length) {
  switch (type) {
    case BURNISH_FLOAT32: FOLD(float, double) break;
    case BURNISH_FLOAT64: FOLD(double, double) break;
    case BURNISH_INT64: FOLD(int64_t, int64_t) break;
    default: FOLD(uint64_t, uint64_t)
  }
}
