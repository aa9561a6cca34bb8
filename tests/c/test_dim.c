// Symbolic dims against plain integer arithmetic.
#include "support.h"

#include "ir/graph.h"

enum { SYMBOLS = 3, POINTS = 24 };

// An expression, and its value at each point as computed without the algebra.
typedef struct {
  bn_dim dim;
  int64_t values[POINTS];
} sample;

static int64_t floor_quotient(int64_t a, int64_t b) {
  if (!b) return 0;  // unused
  const int64_t rest = (a % b + b) % b;
  return (a - rest) / b;
}

static sample combine(int operation, const sample *a, const sample *b) {
  static bn_dim (*const operations[])(bn_dim, bn_dim) = {bn_dim_add, bn_dim_sub, bn_dim_mul, bn_dim_div,
                                                         bn_dim_mod, bn_dim_min, bn_dim_max, bn_dim_less};
  for (int i = 0; i < POINTS; i++) {
    if (!b->values[i] && (operations[operation] == bn_dim_div || operations[operation] == bn_dim_mod)) return *a;
  }
  sample result = {operations[operation](a->dim, b->dim)};
  for (int i = 0; i < POINTS; i++) {
    const int64_t x = a->values[i], y = b->values[i], q = floor_quotient(x, y);
    result.values[i] = (int64_t[]){x + y, x - y, x * y, q, x - q * y, BN_MIN(x, y), BN_MAX(x, y), x < y}[operation];
  }
  return result;
}

static sample random_sample(uint64_t *seed, const sample *symbols, int depth) {
  if (depth && draw(seed, 0, 5)) {
    const sample a = random_sample(seed, symbols, depth - 1),
                 b = random_sample(seed, symbols, (int)draw(seed, 0, depth - 1));
    return combine((int)draw(seed, 0, 7), &a, &b);
  }
  if (draw(seed, 0, 1)) return symbols[draw(seed, 0, SYMBOLS - 1)];
  sample constant = {bn_dim_of(symbols->dim->owner, draw(seed, -4, 8))};
  for (int i = 0; i < POINTS; i++) constant.values[i] = constant.dim->min;
  return constant;
}

ARENA_TEST(all_that_is_proved_is_true) {
  uint64_t seed = 1;
  bn_graph *graph = bn_graph_create(arena, NULL, NULL);
  sample symbols[SYMBOLS];
  int64_t points[POINTS][SYMBOLS];
  for (int s = 0; s < SYMBOLS; s++) {
    const int64_t min = (int64_t[]){1, 0, 5}[s], max = (int64_t[]){4, 9, 40}[s];
    symbols[s].dim = bn_dim_symbol(&graph->dims, "s", min, min + 2, max, 0);
    for (int i = 0; i < POINTS; i++) {
      symbols[s].values[i] = points[i][s] = i < 8 ? (i >> s & 1 ? max : min) : draw(&seed, min, max);
    }
  }
  int proofs = 0;
  for (int round = 0; round < 20000; round++) {
    const sample a = random_sample(&seed, symbols, 4), b = random_sample(&seed, symbols, 2);
    const bool at_most = bn_dim_at_most(a.dim, b.dim);
    bn_dim quotient = bn_dim_exact_div(a.dim, b.dim);
    proofs += at_most && a.dim->max > b.dim->min;
    for (int i = 0; i < POINTS; i++) {
      assert_int_equal(bn_dim_evaluate(a.dim, points[i]), a.values[i]);
      assert_true(a.dim->min <= a.values[i] && a.values[i] <= a.dim->max);
      assert_int_equal(a.dim->multiple ? a.values[i] % a.dim->multiple : a.values[i], 0);
      if (at_most) assert_true(a.values[i] <= b.values[i]);
      if (quotient) assert_int_equal(bn_dim_evaluate(quotient, points[i]) * b.values[i], a.values[i]);
    }
  }
  assert_true(proofs > 500);  // beyond what bounds alone show
}

static bn_dim strided(bn_dim size, int64_t kernel, int64_t padding) {
  return bn_dim_plus(bn_dim_div(bn_dim_plus(size, 2 * padding - kernel), bn_dim_of(size->owner, 2)), 1);
}

ARENA_TEST(equal_sizes_are_one_pointer) {
  bn_dims *dims = &bn_graph_create(arena, NULL, NULL)->dims;
  bn_dim n = bn_dim_symbol(dims, "n", 1, 8, 64, 0), h = bn_dim_symbol(dims, "h", 32, 224, 1024, 0);
  assert_ptr_equal(strided(strided(h, 7, 3), 3, 1), strided(strided(h, 1, 0), 1, 0));
  bn_dim area = bn_dim_mul(strided(h, 3, 0), strided(h, 5, 0));
  assert_ptr_equal(bn_dim_div(bn_dim_mul(bn_dim_times(n, 12), area), area), bn_dim_times(n, 12));
  assert_ptr_equal(bn_dim_min(h, bn_dim_of(dims, INT64_MAX)), h);
  assert_ptr_equal(bn_dim_min(bn_dim_mul(n, h), h), h);
  assert_int_equal(dims->claims.count, 0);
}

ARENA_TEST(claims_are_proved_refuted_or_recorded) {
  bn_dims *dims = &bn_graph_create(arena, NULL, NULL)->dims;
  bn_dim a = bn_dim_symbol(dims, "a", 1, 2, 9, 0), b = bn_dim_symbol(dims, "b", 1, 2, 9, 0);
  assert_true(bn_claim_at_most(a, bn_dim_add(a, b)));
  assert_false(bn_claim_equal(a, bn_dim_add(a, b)));
  assert_int_equal(dims->claims.count, 0);
  assert_true(bn_claim_equal(a, b) && bn_claim_equal(a, b));
  assert_int_equal(dims->claims.count, 1);
  assert_true(bn_claim_holds(dims->claims.items, (int64_t[]){3, 3}));
  assert_false(bn_claim_holds(dims->claims.items, (int64_t[]){3, 4}));
}

static void square_for_ever(bn_arena *arena, void *unused) {
  (void)unused;
  bn_dim size = bn_dim_of(&bn_graph_create(arena, NULL, NULL)->dims, 3);
  for (int i = 0; i < 10; i++) size = bn_dim_mul(size, size);
}

static void overflow_is_refused(void **state) {
  expect_failure(bn_try_with_arena(square_for_ever, state), BURNISH_UNSUPPORTED, "overflows");
}

int main(void) {
  const struct CMUnitTest tests[] = {
      cmocka_unit_test(all_that_is_proved_is_true),
      cmocka_unit_test(equal_sizes_are_one_pointer),
      cmocka_unit_test(claims_are_proved_refuted_or_recorded),
      cmocka_unit_test(overflow_is_refused),
  };
  return cmocka_run_group_tests(tests, NULL, NULL);
}
