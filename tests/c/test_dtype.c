// The 16-bit conversions, over every value, against the formats' definitions.
#include "support.h"

#include <math.h>

#include "base/dtype.h"

typedef struct {
  bn_dtype type;
  int fraction_bits, bias;
  uint16_t infinity;
} format;

static double defined_value(const format *f, int bits) {
  const int exponent = bits >> f->fraction_bits, fraction = bits & ((1 << f->fraction_bits) - 1);
  return ldexp(fraction + (exponent ? 1 << f->fraction_bits : 0),
               (exponent ? exponent : 1) - f->bias - f->fraction_bits);
}

static uint16_t rounded(const format *f, float value) {
  uint16_t one, many;
  bn_write_real(f->type, &one, 0, value);
  bn_narrow(f->type, &many, &value, 1);
  assert_int_equal(one, many);
  return one;
}

static void every_value_converts_and_ties_go_to_even(void **state) {
  const format *f = *state;
  for (uint16_t bits = 0; bits < f->infinity; bits++) {
    const double value = defined_value(f, bits);
    const float tie = (float)((value + defined_value(f, bits + 1)) / 2);
    assert_true(bn_read_real(f->type, &bits, 0) == value);
    assert_int_equal(rounded(f, (float)-value), bits | 0x8000);
    assert_int_equal(rounded(f, nextafterf(tie, 0)), bits);
    assert_int_equal(rounded(f, tie), bits + bits % 2);
    assert_int_equal(rounded(f, nextafterf(tie, INFINITY)), bits + 1);
  }
  const uint16_t special[] = {rounded(f, INFINITY), rounded(f, NAN)};
  assert_true(isinf(bn_read_real(f->type, special, 0)) && isnan(bn_read_real(f->type, special, 1)));
}

int main(void) {
  format half = {BURNISH_FLOAT16, 10, 15, 0x7c00}, brain = {BURNISH_BFLOAT16, 7, 127, 0x7f80};
  const struct CMUnitTest tests[] = {
      cmocka_unit_test_prestate(every_value_converts_and_ties_go_to_even, &half),
      cmocka_unit_test_prestate(every_value_converts_and_ties_go_to_even, &brain),
  };
  return cmocka_run_group_tests(tests, NULL, NULL);
}
