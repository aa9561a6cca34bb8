// A depthwise convolution. A thread computes PATCH_H x PATCH_W pixels of LANES channels, and reads each input once.
enum {
  SPAN_H = (PATCH_H - 1) * STRIDE_H + (TAPS_H - 1) * DILATION_H + 1,
  SPAN_W = (PATCH_W - 1) * STRIDE_W + (TAPS_W - 1) * DILATION_W + 1,
};

// The tap through which `output` sees `input`, or -1. Unrolling makes it a constant.
INLINE constexpr int tap_between(int input, int output, int stride, int dilation, int taps) {
  const int distance = input - output * stride;
  return distance >= 0 && distance % dilation == 0 && distance / dilation < taps ? distance / dilation : -1;
}

KERNEL(1) {
  begin_kernel(p);
  const Index slot = least<Index>(block_index(p) * THREADS + threadIdx.x, SLOTS - 1);
  const bool live = block_index(p) * THREADS + threadIdx.x < SLOTS;
  const Index across = ceil_over(OUTPUT_W, PATCH_W), down = ceil_over(OUTPUT_H, PATCH_H);
  const Index channel = modulo(slot, CHANNELS / LANES) * LANES, patch = over(slot, CHANNELS / LANES);
  const Index w0 = modulo(patch, across) * PATCH_W, h0 = modulo(over(patch, across), down) * PATCH_H;
  const Index n = over(over(patch, across), down);
  const auto row_of = [&](int y, int x) {
    return (n * OUTPUT_H + least<Index>(h0 + y, OUTPUT_H - 1)) * OUTPUT_W + least<Index>(w0 + x, OUTPUT_W - 1);
  };

  Pack<Element, LANES> weights[TAPS_H][TAPS_W];
  EACH(i, TAPS_H)
    EACH(k, TAPS_W) weights[i][k] = load<LANES>((const Element *)WEIGHTS + (i * TAPS_W + k) * CHANNELS + channel);
  Epilogue stages[PATCH_H][PATCH_W];
  EACH(y, PATCH_H)
    EACH(x, PATCH_W) stages[y][x].fetch_constants(p, row_of(y, x), channel);
  const Index top = h0 * STRIDE_H - BEFORE_H, left = w0 * STRIDE_W - BEFORE_W;
  const Element *corner = X + (n * PITCH_N + top * PITCH_H + left * PITCH_W + channel);
  wait_for_inputs(p);

  float sums[PATCH_H][PATCH_W][LANES] = {};
  EACH(row, SPAN_H) {
    const bool has_row = top + row >= 0 & top + row < INPUT_H;
    Pack<Element, LANES> inputs[SPAN_W];
    EACH(column, SPAN_W) {
      const bool inside = has_row & left + column >= 0 & left + column < INPUT_W;
      inputs[column] = load_if<LANES>(inside, corner + (row * PITCH_H + column * PITCH_W));
    }
    EACH(y, PATCH_H) {
      const int i = tap_between(row, y, STRIDE_H, DILATION_H, TAPS_H);
      if (i >= 0)
        EACH(k, TAPS_W)
          EACH(x, PATCH_W)
            EACH(j, LANES)
              sums[y][x][j] = fmaf(inputs[x * STRIDE_W + k * DILATION_W].get(j), weights[i][k].get(j), sums[y][x][j]);
    }
  }
  EACH(y, PATCH_H)
    EACH(x, PATCH_W) stages[y][x].fetch(p, row_of(y, x), channel);
  EACH(y, PATCH_H)
    EACH(x, PATCH_W)
      stages[y][x].finish(p, row_of(y, x), channel, sums[y][x], live && h0 + y < OUTPUT_H && w0 + x < OUTPUT_W);
}
