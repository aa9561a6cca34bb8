// Winograd's inner product, for processors whose adders work beside their multipliers. Since
//
//   a0 b0 + a1 b1 = (a0 + b1) (a1 + b0) - a0 a1 - b0 b1,
//
// and the last two terms are summed once for each row of A and column of B, three steps along k take two
// multiply-adds and two additions, which such a processor does in the time of two multiply-adds.
//
// Adding a to b is accurate only if they are of like size, so both are first balanced by exact powers of two: each
// step of k by the size of its weights, with a random sign that keeps the extra terms from piling up, and then each
// column of B and row of A. An element's error is then that of a plain sum over weights that are all of typical size.
// That is no promise for sparse or spiky weights, nor for integers, which users expect to be exact; so panels that
// hold such weights, and rows that are zero, huge or not finite, take plain steps.
#pragma once

#include "cpu/cpu.h"

// Packed weights, as panels of `depth` rows, and the tables that follow them. Offsets count words.
typedef struct {
  int64_t depth, panel_width, width;  // the last is that of all panels together
  int64_t factors, pair_factors, inverses, column_scales, column_terms, suits, size;
} bn_triples_layout;

bn_triples_layout bn_lay_out_triples(int64_t depth, int64_t panel_width, int64_t width);

// Once the panels are packed, each step of k is measured, in so many parts, and after that each panel is balanced.
#define BN_MEASURING_PARTS 8
void bn_measure_weights(const bn_isa *isa, const bn_triples_layout *layout, float *packed, int64_t part);
void bn_balance_weights(const bn_isa *isa, const bn_triples_layout *layout, float *packed, int64_t panel);

// A block of A, balanced.
typedef struct {
  float *rows, *scales, *terms;
  int64_t row;
} bn_balanced_rows;

size_t bn_balanced_size(const bn_triples_layout *layout, int64_t rows);
bn_balanced_rows bn_balanced_rows_at(const bn_triples_layout *layout, void *memory, int64_t rows);
// `from` may be the block's own rows.
void bn_balance_rows(const bn_isa *isa, const bn_triples_layout *layout, const float *packed, bn_balanced_rows to,
                     bn_tile from, int64_t rows);
// As the isa's matmul, with the block for A. The product's a_offset is a multiple of 3, as is its length until the end.
void bn_multiply_triples(const bn_isa *isa, const bn_triples_layout *layout, const float *packed, bn_balanced_rows a,
                         int64_t column, const bn_matmul *product);
