// The matrix micro-kernels. Each sum is one chain of multiply-adds in the order of k, so its bits do
// not depend on the shape of the tile.
#pragma once

#include "cpu/simd/tiles.h"

#define MAX_ROWS 8
#define MAX_VECTORS 4
// A shorter tile would not hide the fetching of its own results.
#define STEPS_TO_PREFETCH 48
#define EACH_ROW(r) EACH_OF(r, rows)
#define EACH_VECTOR(v) EACH_OF(v, vectors)
// The lanes that exist in vector v of a tile whose last vector has `last`.
#define LANES_OF(v) ((v) == vectors - 1 ? last : LANES)

// X(rows, vectors) for each tile that fits the registers.
#define UP_TO_4_ROWS(X, vectors) X(1, vectors) X(2, vectors) X(3, vectors) X(4, vectors)
#define UP_TO_6_ROWS(X, vectors) UP_TO_4_ROWS(X, vectors) X(5, vectors) X(6, vectors)
#define UP_TO_8_ROWS(X, vectors) UP_TO_6_ROWS(X, vectors) X(7, vectors) X(8, vectors)
#if REGISTERS == 32
#define TILE_SHAPES(X) UP_TO_8_ROWS(X, 1) UP_TO_8_ROWS(X, 2) UP_TO_8_ROWS(X, 3) UP_TO_6_ROWS(X, 4)
#define TILE_ROWS 0, 8, 8, 8, 6
#define WIDEST_TILE 4
#else
#define TILE_SHAPES(X) UP_TO_8_ROWS(X, 1) UP_TO_6_ROWS(X, 2) UP_TO_4_ROWS(X, 3)
#define TILE_ROWS 0, 8, 6, 4
#define WIDEST_TILE 3
#endif

typedef vfloat tile_sums[MAX_ROWS][MAX_VECTORS];

INLINE void clear_sums(tile_sums sums, int rows, int vectors) { EACH_ROW(r) EACH_VECTOR(v) sums[r][v] = splat(0); }

INLINE void add_rows(tile_sums sums, int rows, int vectors, int64_t last, int64_t count, bn_rows from, int64_t row,
                     int64_t column, bool narrow) {
  int64_t size = narrow ? 2 : 4;
  const char *at = walk(from.data, (row * from.row + column) * size);
  EACH_ROW(r) {
    if (r >= count) break;
    EACH_VECTOR(v) sums[r][v] += load_either(at + size * v * LANES, LANES_OF(v), narrow);
    at = walk(at, from.row * size);
  }
}

INLINE void store_rows(tile_sums sums, int rows, int vectors, int64_t last, int64_t count, bn_rows to, int64_t row,
                       int64_t column, bool narrow) {
  int64_t size = narrow ? 2 : 4;
  char *at = walk(to.data, (row * to.row + column) * size);
  EACH_ROW(r) {
    if (r >= count) break;
    EACH_VECTOR(v) {
      if (narrow)
        store_halves((uint16_t *)at + (int64_t)v * LANES, to_bfloat16(sums[r][v]), LANES_OF(v));
      else
        store_first((float *)at + (int64_t)v * LANES, sums[r][v], LANES_OF(v));
    }
    at = walk(at, to.row * size);
  }
}

// Writes the first `count` rows at (row, column). Activations too long to unroll are left to finish_in_cache.
INLINE void finish_sums(tile_sums sums, int rows, int vectors, int64_t last, int64_t count, const bn_finish *finish,
                        int64_t row, int64_t column) {
  if (finish->bias) {
    EACH_VECTOR(v) {
      vfloat bias = load_first(finish->bias + column + (int64_t)v * LANES, LANES_OF(v));
      EACH_ROW(r) sums[r][v] += bias;
    }
  }
  if (finish->addend.data && finish->addend.narrow)
    add_rows(sums, rows, vectors, last, count, finish->addend, row, column, true);
  else if (finish->addend.data)
    add_rows(sums, rows, vectors, last, count, finish->addend, row, column, false);
  const bn_activation *with = finish->activation;
  if (with && with->kind == BN_CLAMP) {
    EACH_ROW(r) EACH_VECTOR(v) sums[r][v] = activated(sums[r][v], BN_CLAMP, with);
  } else if (with && with->kind == BN_GATED_CLAMP) {
    EACH_ROW(r) EACH_VECTOR(v) sums[r][v] = activated(sums[r][v], BN_GATED_CLAMP, with);
  }
  if (finish->out.narrow)
    store_rows(sums, rows, vectors, last, count, finish->out, row, column, true);
  else
    store_rows(sums, rows, vectors, last, count, finish->out, row, column, false);
}

INLINE void finish_in_cache(const bn_finish *finish, int64_t row, int64_t rows) {
  if (!finish->activation || finish->activation->kind <= BN_GATED_CLAMP) return;
  bn_tile out = {bn_rows_from(finish->out, row).data, finish->out.row, 1};
  activate(out, out, rows, finish->columns, finish->activation);
}

// ---- Matrix products

INLINE vfloat multiply_add(vfloat a, vfloat b, vfloat sum, bool pairs) {
#if defined(__AVX512F__)
  if (pairs) {
    // In assembly, so that the rest of the file is not compiled for an extension that a processor may lack.
    __asm__("vdpbf16ps %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b));
    return sum;
  }
#endif
  (void)pairs;
  return fmadd(a, b, sum);
}

// A stream of prefetches that advances at each step along k.
typedef struct {
  uintptr_t address, step;
} lookahead;

INLINE void prefetch(uintptr_t address) { __builtin_prefetch((const void *)address, 0, 2); }

INLINE void multiply_step(tile_sums sums, const float *const *a, int64_t k, const float *b, int rows, int vectors,
                          bool pairs) {
  vfloat across[MAX_VECTORS];
  EACH_VECTOR(v) across[v] = load(b + (int64_t)v * LANES);
  EACH_ROW(r) {
    vfloat factor = broadcast(a[r] + k);
    EACH_VECTOR(v) sums[r][v] = multiply_add(factor, across[v], sums[r][v], pairs);
  }
}

INLINE void find_plain_rows(const float **a, const bn_matmul *m, int64_t row, int rows) {
  EACH_ROW(r) a[r] = r ? walk(a[r - 1], m->a_row * 4) : walk(m->a, (row * m->a_row + m->a_offset) * 4);
}

INLINE void matmul_tile(const bn_matmul *m, int64_t row, lookahead ahead, int rows, int vectors, bool pairs) {
  int64_t last = m->finish.columns - (int64_t)(vectors - 1) * LANES, length = m->length, b_row = m->b_row;
  tile_sums sums;
  clear_sums(sums, rows, vectors);
  const float *b = m->b;
  int64_t segment = 0;
  do {
    const float *a[MAX_ROWS];
    if (m->starts) {
      const float *const *starts = walk(m->starts, (segment * m->a_row + row) * (int64_t)sizeof *starts);
      EACH_ROW(r) a[r] = starts[r] + m->a_offset;
    } else {
      find_plain_rows(a, m, row, rows);
    }
    for (int64_t k = 0; k < length; k++, b += b_row, ahead.address += ahead.step) {
      prefetch(ahead.address);
      multiply_step(sums, a, k, b, rows, vectors, pairs);
    }
  } while (++segment < m->segments);
  finish_sums(sums, rows, vectors, last, rows, &m->finish, row, 0);
}

typedef void (*tile_kernels[MAX_VECTORS + 1][MAX_ROWS + 1])(const bn_matmul *m, int64_t row, lookahead ahead);

#define DEFINE_TILE(rows, vectors)                                                          \
  static void matmul_##rows##x##vectors(const bn_matmul *m, int64_t row, lookahead ahead) { \
    matmul_tile(m, row, ahead, rows, vectors, false);                                       \
  }
#define LIST_TILE(rows, vectors) [0][vectors][rows] = matmul_##rows##x##vectors,
#define DEFINE_PAIRS_TILE(rows, vectors)                                                   \
  static void pairs_##rows##x##vectors(const bn_matmul *m, int64_t row, lookahead ahead) { \
    matmul_tile(m, row, ahead, rows, vectors, true);                                       \
  }
#define LIST_PAIRS_TILE(rows, vectors) [1][vectors][rows] = pairs_##rows##x##vectors,
#if defined(__AVX512F__)
#define PAIRS_TILE_SHAPES TILE_SHAPES
#else
#define PAIRS_TILE_SHAPES(X)
#endif
TILE_SHAPES(DEFINE_TILE)
PAIRS_TILE_SHAPES(DEFINE_PAIRS_TILE)

// Asks early for the lines that a tile's end will touch.
INLINE void prefetch_rows(bn_rows from, int64_t row, int64_t rows, int64_t columns, bool writing) {
  int64_t size = from.narrow ? 2 : 4;
  const char *line = bn_rows_from(from, row).data;
  for (int64_t r = 0; r < rows; r++, line = walk(line, from.row * size)) {
    for (int64_t at = 0; at < columns * size; at += 64) {
      if (writing)
        __builtin_prefetch(line + at, 1);
      else
        __builtin_prefetch(line + at);
    }
  }
}

// The rows are shared evenly between the tiles, since a tile of very few rows cannot keep the processor busy.
INLINE void run_tiles(const bn_matmul *m, const tile_kernels kernels, const int *tile_rows) {
  int64_t vectors = BN_CEIL_DIV(m->finish.columns, LANES), tiles = BN_CEIL_DIV(m->rows, tile_rows[vectors]);
  int64_t least = m->rows / tiles, taller = m->rows % tiles, steps = m->segments * m->length;
  lookahead ahead = {(uintptr_t)m->b, 0};
  if (m->ahead_size && steps) ahead = (lookahead){(uintptr_t)m->ahead, BN_CEIL_DIV(m->ahead_size, tiles * steps)};
  ahead.step = BN_MIN(ahead.step, 64);
  for (int64_t tile = 0, row = 0; tile < tiles; tile++, ahead.address += steps * ahead.step) {
    int64_t rows = least + (tile < taller);
    if (steps >= STEPS_TO_PREFETCH) {
      prefetch_rows(m->finish.out, row, rows, m->finish.columns, true);
      if (m->finish.addend.data && m->finish.addend.data != m->finish.out.data)
        prefetch_rows(m->finish.addend, row, rows, m->finish.columns, false);
    }
    kernels[vectors][rows](m, row, ahead);
    finish_in_cache(&m->finish, row, rows);
    row += rows;
  }
}

static void matmul(const bn_matmul *m) {
  static const tile_kernels kernels[2] = {TILE_SHAPES(LIST_TILE) PAIRS_TILE_SHAPES(LIST_PAIRS_TILE)};
  static const int tile_rows[] = {TILE_ROWS};
  run_tiles(m, kernels[m->pairs], tile_rows);
}
