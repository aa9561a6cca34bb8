// Depthwise convolution, with channels along the lanes. It also serves groups of a few channels that lie within a
// vector: in turn t, each lane meets the channel whose number differs from its own by the bits of t.
#pragma once

#include "cpu/simd/products.h"

#define MAX_TAPS 7

// What is fixed when a kernel is compiled. With `taps` 1 it serves any window, a tap at a time.
typedef struct {
  int taps, stride;
  bool grouped;
} window_form;

// Bit j tells whether first + j * step lies within [0, size), for j below `count`.
INLINE uint32_t inside_bits(int64_t first, int64_t step, int count, int64_t size) {
  if (first >= 0 && first + (count - 1) * step < size) return UINT32_MAX;
  uint32_t bits = 0;
  for (int j = 0; j < count; j++) bits |= (uint32_t)((uint64_t)(first + j * step) < (uint64_t)size) << j;
  return bits;
}

INLINE int inputs_of(window_form form) { return (MAX_ROWS - 1) * form.stride + form.taps; }

// Adds neighbouring taps to the sums of MAX_ROWS pixels, loading each input once.
INLINE void slide_window(tile_sums sums, const float *input, int64_t step, uint32_t inside, int64_t lanes,
                         const float *weights, int turn, window_form form) {
  vfloat factors[MAX_TAPS];
  vint order = lane_numbers() ^ turn;
  EACH_OF(t, form.taps) factors[t] = load(weights + (int64_t)t * LANES);
  UNROLLED for (int j = 0; j < inputs_of(form); j++, input = walk(input, step)) {
    if (__builtin_expect(!(inside >> j & 1), 0)) continue;
    vfloat x = load_first(input, lanes);
    if (form.grouped) x = permute(x, order);
    EACH_OF(t, form.taps) {
      int pixel = (j - t) / form.stride;
      if (j >= t && (j - t) % form.stride == 0 && pixel < MAX_ROWS)
        sums[pixel][0] = fmadd(x, factors[t], sums[pixel][0]);
    }
  }
}

// Up to MAX_ROWS pixels from (y, x) on. They lie `spread` apart, so that those of a dilated window share inputs.
INLINE void depthwise_pixels(const bn_depthwise *d, int64_t y, int64_t x, int64_t spread, window_form form) {
  int64_t top = y * d->y.stride - d->y.before, left = x * d->x.stride - d->x.before;
  int64_t gap = form.taps == 1 ? d->x.stride : spread, across = form.taps == 1 ? d->x.taps : form.taps;
  int64_t pixel = (y - d->first_row) * d->x.out_size + x, count = d->x.out_size - x;
  if (spread > 1) count = BN_CEIL_DIV(count, spread);
  int turns = form.grouped ? d->group_size : 1;
  bn_finish finish = d->finish;
  finish.out = bn_rows_from(finish.out, pixel), finish.out.row *= spread;
  finish.addend = bn_rows_from(finish.addend, pixel), finish.addend.row *= spread;
  uint32_t inside = inside_bits(left, gap, inputs_of(form), d->x.size);
  for (int64_t c = 0; c < finish.columns; c += LANES) {
    int64_t lanes = BN_MIN(LANES, finish.columns - c);
    tile_sums sums;
    clear_sums(sums, MAX_ROWS, 1);
    for (int64_t i = 0, row = top; i < d->y.taps; i++, row += d->y.dilation) {
      if ((uint64_t)row >= (uint64_t)d->y.size) continue;
      const float *weights = d->weights + (c * d->y.taps + i * LANES) * turns * across;
      for (int turn = 0; turn < turns; turn++) {
        for (int64_t t = 0, column = left; t < across; t += form.taps, column += d->x.dilation) {
          if (form.taps == 1) inside = inside_bits(column, gap, inputs_of(form), d->x.size);
          const float *input = walk(d->input, (d->origin + row * d->y.step + column * d->x.step + c) * 4);
          slide_window(sums, input, gap * d->x.step * 4, opaque(inside), lanes, weights + (turn * across + t) * LANES,
                       turn, form);
        }
      }
    }
    finish_sums(sums, MAX_ROWS, 1, lanes, (int64_t)opaque(count), &finish, 0, c);
  }
}

INLINE void depthwise_rows(const bn_depthwise *conv, window_form form) {
  bn_depthwise d = *conv;
  int64_t spread = form.taps == 1 ? 1 : d.x.dilation;
  for (int64_t row = 0; row < d.rows; row++) {
    for (int64_t phase = 0; phase < BN_MIN(spread, d.x.out_size); phase++) {
      for (int64_t x = phase; x < d.x.out_size; x += MAX_ROWS * spread)
        depthwise_pixels(&d, d.first_row + row, x, spread, form);
    }
    finish_in_cache(&conv->finish, row * d.x.out_size, d.x.out_size);
  }
}

#define WINDOWS(X) X(3, 1, 0) X(3, 2, 0) X(5, 1, 0) X(5, 2, 0) X(7, 1, 0) X(3, 1, 1) X(3, 2, 1)
#define DEFINE_WINDOW(taps, stride, grouped)                                                                \
  static __attribute__((noinline)) void depthwise_##taps##_##stride##_##grouped(const bn_depthwise *conv) { \
    depthwise_rows(conv, (window_form){taps, stride, grouped});                                             \
  }
WINDOWS(DEFINE_WINDOW)
DEFINE_WINDOW(1, 1, 0)
DEFINE_WINDOW(1, 1, 1)

static void depthwise(const bn_depthwise *conv) {
  const bn_conv_axis *x = &conv->x;
  void (*kernel)(const bn_depthwise *) = conv->group_size > 1 ? depthwise_1_1_1 : depthwise_1_1_0;
#define CHOOSE_WINDOW(width, step, grouped)                                             \
  if (x->taps == (width) && x->stride == (step) && (x->dilation == 1 || (step) == 1) && \
      (conv->group_size > 1) == (grouped))                                              \
    kernel = depthwise_##width##_##step##_##grouped;
  WINDOWS(CHOOSE_WINDOW)
  kernel(conv);
}
