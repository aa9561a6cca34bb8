#include "ops/formats.h"

#include <math.h>

#include "ops/compose.h"

static const bn_format_info formats[] = {
    {17, "float8e4m3fn", BURNISH_FLOAT32, BN_TOP_IS_NAN, 8, 3, 7, 448},
    {18, "float8e4m3fnuz", BURNISH_FLOAT32, BN_MINUS_ZERO_NAN, 8, 3, 8, 240},
    {19, "float8e5m2", BURNISH_FLOAT32, BN_IEEE, 8, 2, 15, 57344},
    {20, "float8e5m2fnuz", BURNISH_FLOAT32, BN_MINUS_ZERO_NAN, 8, 2, 16, 57344},
    {21, "uint4", BURNISH_UINT8, BN_INTEGERS, 4, .greatest = 15},
    {22, "int4", BURNISH_INT8, BN_INTEGERS, 4, .greatest = 7},
    {23, "float4e2m1", BURNISH_FLOAT32, BN_ALL_FINITE, 4, 1, 1, 6},
    {24, "float8e8m0", BURNISH_FLOAT32, BN_POWERS_OF_TWO, 8, 0, 127, 0x1p127},
    {25, "uint2", BURNISH_UINT8, BN_INTEGERS, 2, .greatest = 3},
    {26, "int2", BURNISH_INT8, BN_INTEGERS, 2, .greatest = 1},
};

const bn_format_info *bn_find_format(int64_t number) {
  for (int i = 0; i < BN_COUNT(formats); i++)
    if (formats[i].number == number) return &formats[i];
  return NULL;
}

const char *bn_onnx_type_name(bn_arena *arena, int64_t number) {
  static const char *const others[] = {
      [8] = "string", [14] = "complex64", [15] = "complex128", [27] = "float6e2m3", [28] = "float6e3m2"};
  const bn_format_info *format = bn_find_format(number);
  const char *name = format ? format->name : number >= 0 && number < BN_COUNT(others) ? others[number] : NULL;
  return name ? bn_format(arena, "the type %s", name) : bn_format(arena, "type number %lld", (long long)number);
}

// The spacing of the format's values around a magnitude, found by bisection, and how often the least was doubled.
static bn_node *spacing(const bn_format_info *format, bn_node *magnitude, bn_node **doublings) {
  bool powers = format->coding == BN_POWERS_OF_TWO;
  bn_node *unit = bn_like(magnitude, ldexp(1, !powers - format->bias - format->fraction_bits));
  *doublings = bn_like(magnitude, 0);
  for (int step = 1 << (format->bits - format->fraction_bits - !powers - 1); step; step /= 2) {
    bn_node *larger = bn_at_most(bn_times(unit, ldexp(1, step + format->fraction_bits)), magnitude);
    unit = bn_select(larger, bn_times(unit, ldexp(1, step)), unit);
    *doublings = bn_select(larger, bn_plus(*doublings, step), *doublings);
  }
  return unit;
}

static bn_node *wrap(const bn_format_info *format, bn_node *x) {
  double half = -bn_least_of(format);
  x = bn_plus(bn_cast(x, BURNISH_INT64), half);
  return bn_cast(bn_plus(bn_and(x, bn_like(x, (1 << format->bits) - 1)), -half), format->holder);
}

static bn_node *round_to_power(const bn_format_info *format, bn_node *x, bool saturate, bn_rounding rounding) {
  x = bn_abs(bn_cast(x, BURNISH_FLOAT64));
  bn_node *kept = bn_clamp(x, bn_like(x, 0x1p-127), bn_like(x, format->greatest)), *doublings;
  bn_node *below = spacing(format, kept, &doublings), *y = below;
  if (rounding == BN_ROUND_UP_MODE) y = bn_select(bn_less(below, kept), bn_times(below, 2), below);
  if (rounding == BN_ROUND_NEAREST_MODE) y = bn_select(bn_less(kept, bn_times(below, 1.5)), below, bn_times(below, 2));
  return bn_cast(bn_select(bn_equal(x, saturate ? x : kept), y, bn_like(y, NAN)), format->holder);
}

bn_node *bn_round_to_format(const bn_format_info *format, bn_node *x, bool saturate, bn_rounding rounding) {
  if (format->coding == BN_INTEGERS && bn_is_float(x->type)) {
    // ONNX leaves a real that does not fit undefined. Its reference gives 0.
    bn_node *fits = bn_and(bn_at_most(bn_like(x, bn_least_of(format)), x), bn_at_most(x, bn_like(x, format->greatest)));
    x = bn_select(fits, x, bn_like(x, 0));
  }
  if (format->coding == BN_INTEGERS) return wrap(format, x);
  if (format->coding == BN_POWERS_OF_TWO) return round_to_power(format, x, saturate, rounding);
  if (x->type != BURNISH_FLOAT64) x = bn_cast(x, BURNISH_FLOAT32);
  bn_node *doublings, *unit = spacing(format, bn_abs(x), &doublings), *top = bn_like(x, format->greatest);
  bn_node *y = bn_mul(bn_unary(BN_ROUND_FN, bn_div(x, unit)), unit);
  if (saturate || format->coding == BN_ALL_FINITE)
    y = bn_clamp(y, bn_like(x, -format->greatest), top);
  else
    y = bn_select(bn_less(top, bn_abs(y)), bn_times(y, format->coding == BN_IEEE ? INFINITY : NAN), y);
  if (format->coding == BN_ALL_FINITE) y = bn_select(bn_equal(y, y), y, bn_like(y, -0.0));
  if (format->coding == BN_MINUS_ZERO_NAN) y = bn_select(bn_equal(y, bn_like(y, 0)), bn_like(y, 0), y);
  return bn_cast(y, format->holder);
}

bn_node *bn_encode(const bn_format_info *format, bn_node *values) {
  if (format->coding == BN_INTEGERS) {
    bn_node *codes = bn_cast(values, BURNISH_UINT8);
    return bn_and(codes, bn_like(codes, (1 << format->bits) - 1));
  }
  bn_node *x = format->coding == BN_POWERS_OF_TWO ? bn_cast(values, BURNISH_FLOAT64) : values;
  bn_node *code, *unit = spacing(format, bn_abs(x), &code), *zero = bn_like(x, 0);
  int sign = 1 << (format->bits - 1);
  if (format->coding != BN_POWERS_OF_TWO) {
    code = bn_add(bn_times(code, 1 << format->fraction_bits), bn_div(bn_abs(x), unit));
    if (format->coding == BN_IEEE) code = bn_min(code, bn_like(x, sign - (1 << format->fraction_bits)));
    // Only the reciprocal shows the sign of a zero.
    code = bn_select(bn_or(bn_less(x, zero), bn_less(bn_power(x, -1), zero)), bn_plus(code, sign), code);
  }
  int nan = format->coding == BN_POWERS_OF_TWO ? 255 : format->coding == BN_MINUS_ZERO_NAN ? sign : sign - 1;
  return bn_cast(bn_select(bn_equal(x, x), code, bn_like(x, nan)), BURNISH_UINT8);
}

static double value_of(const bn_format_info *format, int code) {
  if (format->coding == BN_POWERS_OF_TWO) return code == 255 ? NAN : ldexp(1, code - format->bias);
  int sign = 1 << (format->bits - 1), one = 1 << format->fraction_bits;
  int exponent = (code & (sign - 1)) / one, fraction = code % one;
  if (format->coding == BN_MINUS_ZERO_NAN && code == sign) return NAN;
  double size = ldexp(fraction + (exponent ? one : 0), BN_MAX(exponent, 1) - format->bias - format->fraction_bits);
  if (size > format->greatest) size = format->coding == BN_IEEE && !fraction ? INFINITY : NAN;
  return code & sign ? -size : size;
}

bn_node *bn_decode(const bn_format_info *format, bn_node *codes) {
  if (format->coding == BN_INTEGERS) return wrap(format, codes);
  float values[256];
  for (int code = 0; code < BN_COUNT(values); code++) values[code] = (float)value_of(format, code);
  return bn_take(bn_literal(codes->graph, &(burnish_tensor){BURNISH_FLOAT32, 1, {BN_COUNT(values)}, values}), codes, 0);
}

bn_node *bn_unpack(bn_node *bytes, int bits) {
  bn_node *shifts = bn_cast(bn_times(bn_iota(bytes->graph, bn_int(bytes->graph, 8 / bits)), bits), bytes->type);
  bn_node *fields = bn_binary(BN_SHIFT_RIGHT_FN, bn_insert_axes(bytes, 1U << bytes->rank), shifts);
  return bn_merge_axes(bn_and(fields, bn_like(fields, (1 << bits) - 1)), bytes->rank - 1, bytes->rank + 1);
}
