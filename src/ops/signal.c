// Fourier transforms, as products with matrices of roots of unity, and the windows and filters that go with them.
#include <math.h>

#include "ops/linear.h"

// Longer transforms are split into two shorter ones.
enum { LONGEST_PRODUCT = 512 };

typedef struct {
  bn_node *re, *im;  // `im` is NULL for a real signal
} complex_signal;

// exp(sign 2 pi i j k / length), as [rows j, columns k].
static complex_signal roots(const bn_node *like, bn_dim rows, bn_dim columns, bn_dim length, int sign) {
  bn_node *turns = bn_mul(bn_positions(rows, like->graph, 0, 2), bn_iota(like->graph, columns));
  turns = bn_cast(bn_binary(BN_REM_FN, turns, bn_size_like(turns, length)), BURNISH_FLOAT64);
  bn_node *angle = bn_times(bn_div(turns, bn_size_like(turns, length)), sign * 2 * M_PI);
  return (complex_signal){bn_cast(bn_unary(BN_COS_FN, angle), like->type),
                          bn_cast(bn_unary(BN_SIN_FN, angle), like->type)};
}

static complex_signal multiply(complex_signal a, complex_signal b, bn_node *(*times)(bn_node *, bn_node *)) {
  complex_signal y = {times(a.re, b.re), times(a.re, b.im)};
  return a.im ? (complex_signal){bn_sub(y.re, times(a.im, b.im)), bn_add(y.im, times(a.im, b.re))} : y;
}

#define EACH_PART(part, signal) \
  for (bn_node **part = &(signal).re; part && *part; part = part == &(signal).re ? &(signal).im : NULL)

static int64_t short_factor(bn_dim length) {
  if (!bn_dim_is_constant(length) || length->min <= LONGEST_PRODUCT) return 1;
  int64_t factor = BN_MIN((int64_t)sqrt((double)length->min), LONGEST_PRODUCT);
  while (length->min % factor) factor--;
  return factor;
}

// The first `bins` frequencies of the last axis, which is cut or padded with zeros to `length`.
static complex_signal transform(complex_signal x, bn_dim length, bn_dim bins, int sign) {
  bn_graph *graph = x.re->graph;
  int last = x.re->rank - 1;
  bn_dim factor = bn_int(graph, short_factor(length)), given = x.re->dims[last];
  bn_dim used = bn_dim_is(factor, 1) ? bn_dim_min(given, length) : length;
  EACH_PART(part, x) *part = bn_pad_axis(*part, last, bn_int(graph, 0), bn_dim_sub(used, given), NULL);
  if (bn_dim_is(factor, 1)) return multiply(x, roots(x.re, used, bins, length, sign), bn_matmul);
  bn_dim other = bn_dim_div(length, factor);
  EACH_PART(part, x) *part = bn_transpose(bn_split_axis(*part, last, factor, other));
  x = multiply(transform(x, factor, factor, sign), roots(x.re, other, factor, length, sign), bn_mul);
  EACH_PART(part, x) *part = bn_transpose(*part);
  x = transform(x, other, other, sign);
  EACH_PART(part, x) *part = bn_piece(bn_merge_axes(bn_transpose(*part), last, last + 2), last, 0, bins);
  return x;
}

// The last axis holds the real part, and perhaps the imaginary one.
static complex_signal take_apart(bn_node *x) {
  int64_t parts = bn_dim_fix(x->dims[x->rank - 1]);
  BN_REQUIRE(parts == 1 || parts == 2, "the last size of %s must be 1 (real) or 2 (complex)", bn_describe(x));
  return (complex_signal){bn_pick(x, x->rank - 1, 0), parts == 2 ? bn_pick(x, x->rank - 1, 1) : NULL};
}

static bn_node *put_together(complex_signal x) { return bn_stack(x.im ? 2 : 1, (bn_node *[]){x.re, x.im}, x.re->rank); }

static bn_dim one_side(bn_dim length) { return bn_dim_ceil_div(bn_dim_plus(length, 1), 2); }

// Each bin stands for its mirror image too, unless it is that image.
static complex_signal count_both_sides(complex_signal x, bn_dim length) {
  int last = x.re->rank - 1;
  bn_dim bins = bn_dim_min(x.re->dims[last], one_side(length));
  bn_node *twice = bn_times(bn_iota(x.re->graph, bins), 2);
  bn_node *alone = bn_or(bn_equal(twice, bn_like(twice, 0)), bn_equal(twice, bn_size_like(twice, length)));
  EACH_PART(part, x) *part =
      bn_mul(bn_piece(*part, last, 0, bins), bn_select(alone, bn_like(*part, 1), bn_like(*part, 2)));
  return x;
}

static void fourier(bn_call *call) {
  bn_require_rank(call, 0, 2, BN_MAX_RANK);
  int last = call->in[0]->rank - 2;
  int axis =
      bn_axis(call->op->version >= 20 ? bn_constant_int(call, 2, -2) : bn_int_attribute(call, "axis", 1), last + 2);
  BN_REQUIRE(axis <= last, "the last axis cannot be transformed");
  bool inverse = bn_flag_attribute(call, "inverse", false), onesided = bn_flag_attribute(call, "onesided", false);
  bn_dim length = call->in[0]->dims[axis];
  if (inverse && onesided) length = bn_dim_times(bn_dim_plus(length, -1), 2);
  if (call->in[1]) length = bn_one_size(call, 1, 1);
  complex_signal x = take_apart(bn_move_axis(call->in[0], axis, last));
  if (inverse && onesided) x = count_both_sides(x, length);
  x = transform(x, length, onesided && !inverse ? one_side(length) : length, inverse ? 1 : -1);
  if (inverse && onesided) x.im = NULL;
  bn_node *y = bn_move_axis(put_together(x), last, axis);
  call->out[0] = inverse ? bn_div(y, bn_size_like(y, length)) : y;
}

static void short_time_fourier(bn_call *call) {
  bn_require_rank(call, 0, 2, 3);
  bn_require_rank(call, 2, 1, 1);
  bn_node *signal = bn_align(call->in[0], 0, 3), *window = call->in[2];
  bn_dim step = bn_one_size(call, 1, 1);
  bn_dim length = window ? window->count : call->in[3] ? bn_one_size(call, 3, 1) : signal->dims[1];
  if (window && call->in[3]) bn_require_size(bn_one_size(call, 3, 1), length, "frame_length");
  bn_dim count =
      bn_dim_max(bn_dim_plus(bn_dim_div(bn_dim_sub(signal->dims[1], length), step), 1), bn_int(call->graph, 0));
  bn_node *starts = bn_positions(count, call->graph, 0, 2);
  complex_signal x =
      take_apart(bn_take(signal, bn_add(bn_mul(starts, bn_size_like(starts, step)), bn_iota(call->graph, length)), 1));
  EACH_PART(part, x) *part = bn_mul_optional(*part, window);
  call->out[0] =
      put_together(transform(x, length, bn_flag_attribute(call, "onesided", true) ? one_side(length) : length, -1));
}

enum { HANN, HAMMING, BLACKMAN };

static void cosine_window(bn_call *call) {
  static const double terms[][3] = {{0.5, -0.5}, {25.0 / 46, -21.0 / 46}, {0.42, -0.5, 0.08}};
  const double *term = terms[call->row->variant];
  bn_dim size = bn_one_size(call, 0, 0);
  bn_node *at = bn_cast(bn_iota(call->graph, size), BURNISH_FLOAT64), *sum = bn_like(at, term[0]);
  at = bn_div(at, bn_size_like(at, bn_dim_plus(size, -!bn_flag_attribute(call, "periodic", true))));
  for (int i = 1; i < 3; i++) sum = bn_add(sum, bn_times(bn_unary(BN_COS_FN, bn_times(at, 2 * M_PI * i)), term[i]));
  call->out[0] = bn_cast(sum, bn_type_attribute(call, "output_datatype", BURNISH_FLOAT32));
}

// Triangles whose corners are evenly spaced in mels, which are proportional to log(1 + hertz / 700).
static void mel_filters(bn_call *call) {
  bn_dim bands = bn_one_size(call, 0, 0), length = bn_one_size(call, 1, 0);
  bn_node *in[5], *corners[3];
  for (int i = 0; i < 5; i++) in[i] = bn_cast(bn_scalar_input(call, i), BURNISH_FLOAT64);
  for (int i = 3; i < 5; i++) in[i] = bn_unary(BN_LOG1P_FN, bn_times(in[i], 1.0 / 700));
  bn_node *band = bn_cast(bn_iota(call->graph, bands), BURNISH_FLOAT64),
          *step = bn_div(bn_sub(in[4], in[3]), bn_plus(in[0], 2));
  for (int i = 0; i < 3; i++) {
    bn_node *hertz = bn_times(bn_unary(BN_EXPM1_FN, bn_add(bn_mul(bn_plus(band, i), step), in[3])), 700);
    corners[i] = bn_floor(bn_div(bn_mul(hertz, bn_plus(in[1], 1)), in[2]));
  }
  bn_node *bin = bn_cast(bn_positions(one_side(length), call->graph, 0, 2), BURNISH_FLOAT64);
  bn_node *foot = bn_select(bn_less(bin, corners[1]), corners[0], corners[2]);
  bn_node *slope = bn_max(bn_abs(bn_sub(corners[1], foot)), bn_like(bin, 1));
  bn_node *height = bn_max(bn_sub(bn_like(bin, 1), bn_div(bn_abs(bn_sub(bin, corners[1])), slope)), bn_like(bin, 0));
  call->out[0] = bn_cast(height, bn_type_attribute(call, "output_datatype", BURNISH_FLOAT32));
}

const bn_operator bn_signal_operators[] = {
    {"BlackmanWindow", 17, "size:integer", 1, "output_datatype periodic", cosine_window, BLACKMAN},
    {"DFT", 17, "input:real dft_length?:integer", 1, "axis inverse onesided", fourier, 0, BN_WIDE},
    {"DFT", 20, "input:real dft_length?:integer axis?:integer", 1, "inverse onesided", fourier, 0, BN_WIDE},
    {"HammingWindow", 17, "size:integer", 1, "output_datatype periodic", cosine_window, HAMMING},
    {"HannWindow", 17, "size:integer", 1, "output_datatype periodic", cosine_window, HANN},
    {"MelWeightMatrix", 17,
     "num_mel_bins:integer dft_length:integer sample_rate:integer lower_edge_hertz:real upper_edge_hertz:real", 1,
     "output_datatype", mel_filters},
    {"STFT", 17, "signal:real frame_step:integer window?:signal frame_length?:integer", 1, "onesided",
     short_time_fourier, 0, BN_WIDE},
    {0},
};
