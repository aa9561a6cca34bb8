#include "cpu/triples.h"

#include <math.h>

// In words: room for any vector.
#define LINE 16

bn_triples_layout bn_lay_out_triples(int64_t depth, int64_t panel_width, int64_t width) {
  int64_t down = BN_ROUND_UP(depth, LINE), across = BN_ROUND_UP(width, LINE);
  bn_triples_layout l = {depth, panel_width, width, BN_ROUND_UP(depth * width, LINE)};
  l.pair_factors = l.factors + down;
  l.inverses = l.pair_factors + down;
  l.column_scales = l.inverses + down;
  l.column_terms = l.column_scales + across;
  l.suits = l.column_terms + across;
  l.size = l.suits + BN_CEIL_DIV(width, panel_width);
  return l;
}

void bn_measure_weights(const bn_isa *isa, const bn_triples_layout *l, float *packed, int64_t part) {
  int64_t down = l->pair_factors - l->factors, triples = BN_CEIL_DIV(down, 3);
  int64_t first = 3 * bn_part_start(triples, BN_MEASURING_PARTS, part);
  int64_t end = BN_MIN(down, 3 * bn_part_start(triples, BN_MEASURING_PARTS, part + 1));
  float *factors = packed + l->factors;
  for (int64_t k = first; k < end; k++) factors[k] = 0;
  for (int64_t column = 0; column < l->width && first < l->depth; column += l->panel_width) {
    int64_t width = BN_MIN(l->panel_width, l->width - column);
    isa->add_magnitudes(factors + first, packed + column * l->depth + first * width, BN_MIN(end, l->depth) - first,
                        width);
  }
  for (int64_t k = first; k < end; k++) {
    float mean = factors[k] / (float)l->width, sign = bn_hash_int(0, k) >> 32 & 1 ? -1 : 1;
    int power = isfinite(mean) && mean != 0 ? ilogbf(mean) : 0;
    factors[k] = mean == 0 ? 0 : ldexpf(sign, BN_MAX(-40, BN_MIN(40, power)));
    packed[l->inverses + k] = mean == 0 ? 0 : 1 / factors[k];
  }
  for (int64_t k = first; k < end; k++)
    packed[l->pair_factors + k] = k % 3 == 0 && k + 2 < l->depth ? factors[k] * factors[k + 1] : 0;
}

void bn_balance_weights(const bn_isa *isa, const bn_triples_layout *l, float *packed, int64_t panel) {
  int64_t column = panel * l->panel_width;
  packed[l->suits + panel] =
      isa->balance_panel(packed + column * l->depth, l->depth, BN_MIN(l->panel_width, l->width - column),
                         packed + l->inverses, packed + l->column_scales + column, packed + l->column_terms + column);
}

// An odd number of cache lines apart, rows fall in different sets.
static int64_t row_size(const bn_triples_layout *l) { return BN_ROUND_UP(l->depth, LINE) | LINE; }

size_t bn_balanced_size(const bn_triples_layout *l, int64_t rows) { return rows * (row_size(l) + 2) * sizeof(float); }

bn_balanced_rows bn_balanced_rows_at(const bn_triples_layout *l, void *memory, int64_t rows) {
  float *scales = (float *)memory + rows * row_size(l);
  return (bn_balanced_rows){memory, scales, scales + rows, row_size(l)};
}

void bn_balance_rows(const bn_isa *isa, const bn_triples_layout *l, const float *packed, bn_balanced_rows to,
                     bn_tile from, int64_t rows) {
  isa->balance_rows(to.rows, to.row, from, rows, l->depth, packed + l->factors, packed + l->pair_factors, to.scales,
                    to.terms);
}

void bn_multiply_triples(const bn_isa *isa, const bn_triples_layout *l, const float *packed, bn_balanced_rows a,
                         int64_t column, const bn_matmul *product) {
  bool panel_suits = packed[l->suits + column / l->panel_width] != 0;
  bn_matmul m = *product;
  m.a_row = a.row;
  for (int64_t row = 0; row < product->rows; row += m.rows) {
    bool row_suits = isfinite(a.terms[row]), suits = row_suits && panel_suits;
    for (m.rows = 1; row + m.rows < product->rows && (bool)isfinite(a.terms[row + m.rows]) == row_suits;) m.rows++;
    bn_balance balance = {suits, a.scales + row, packed + l->column_scales + column, a.terms + row,
                          suits && !m.a_offset ? packed + l->column_terms + column : NULL};
    m.balance = &balance;
    m.a = a.rows + row * a.row;
    m.finish.out = bn_rows_from(product->finish.out, row);
    m.finish.addend = bn_rows_from(product->finish.addend, row);
    isa->triples(&m);
  }
}
