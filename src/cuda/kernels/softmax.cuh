// What the attention kernels have in common.

// A peak of -infinity means that no key has counted yet.
INLINE float finite_peak(float peak) { return peak == -INFINITY ? 0 : peak; }

// A row's total is 0 if every key is masked, and NaN if a score is. Otherwise it is about 1 or more.
INLINE float normalized(const Args &p, float sum, float total) {
  const float factor = is_half<Element> ? fast_reciprocal(total) : 1 / total;
  return total > 0 ? sum * factor : ZERO_IF_UNDEFINED || KEYS == 0 ? 0 : NAN;
}

struct Head {
  Index batch, head, tile;
  INLINE auto *result(const Args &p, Index query) const {
    return RESULT + ((batch * QUERIES + query) * HEADS + head) * VALUE_SIZE;
  }
};
// Keys and values may serve several heads of queries.
#define OF_HEAD(operand, at) \
  (operand + ((at).batch * operand##_PITCH_0 + over((at).head, operand##_SERVES) * operand##_PITCH_1))

// For kernels in which each head has `tiles` blocks.
INLINE Head head_of_block(const Args &p, Index tiles) {
  const Index line = over(block_index(p), tiles);
  return {over(line, HEADS), modulo(line, HEADS), modulo(block_index(p), tiles)};
}

// The running softmax of a warp's 16 queries, over tensor-core accumulators of MOST keys at a time. With FOLDS_SCALE
// (no bias, and a positive scale) the peaks are exponents of 2, which saves two instructions for each score.
template <int MOST>
struct Softmax {
  float peaks[2] = {-INFINITY, -INFINITY}, totals[2] = {};
  float biases[MOST / 2];

  static INLINE float weight(float score, float peak) {
    return FOLDS_SCALE ? fast_exp2(score - finite_peak(peak)) : fast_exp(score - finite_peak(peak));
  }

  INLINE void fetch_biases(const Args &p, const Head &at, Index query0, Index key0) {
#ifdef BIAS
    const int lane = threadIdx.x % 32;
    EACH(h, 2) {
      const float *row = OF_HEAD(BIAS, at) + least<Index>(query0 + lane / 4 + 8 * h, QUERIES - 1) * BIAS_PITCH_2;
      EACH(n, MOST / 8) UNROLL
      for (int j = 0; j < 2; j += BIAS_LANES) {
        const Index key = key0 + 8 * n + lane % 4 * 2 + j;
        const auto pack = load_if<BIAS_LANES>(key < KEYS, row + key * BIAS_PITCH_3);
        EACH(k, BIAS_LANES) biases[4 * n + 2 * h + j + k] = pack.get(k);
      }
    }
#endif
  }

  // Turns the products of `left` keys or more into the fragments of a first operand, and unless these are the first
  // keys rescales `sums` to the new peaks.
  template <int SCORES, int SUMS>
  INLINE void weigh(float (&scores)[SCORES], Index left, bool first, float (&sums)[SUMS], u32 *weights) {
    constexpr int COUNT = 2 * SCORES;
    if (!FOLDS_SCALE)
      EACH(i, COUNT / 2) {
#ifdef BIAS
        scores[i] = fmaf(scores[i], SCALE, biases[i]);
#else
        scores[i] *= SCALE;
#endif
      }
    if (left < COUNT)
      EACH(i, COUNT / 2) {
        if (i / 4 * 8 + 8 > left && (int)(i / 4 * 8 + threadIdx.x % 4 * 2 + i % 2) >= left) scores[i] = -INFINITY;
      }
    EACH(h, 2) {
      // Two chains for each row keep a lone warp busy.
      float tops[2] = {-INFINITY, -INFINITY}, parts[2] = {};
      EACH(n, COUNT / 8)
        EACH(j, 2) tops[j] = fmaxf(tops[j], scores[4 * n + 2 * h + j]);
      float peak = fmaxf(tops[0], tops[1]);
      EACH(k, 2) peak = fmaxf(peak, __shfl_xor_sync(~0u, peak, 1 << k));
      peak = fmaxf(peaks[h], FOLDS_SCALE ? peak * (SCALE * LOG2_E) : peak);
      EACH(n, COUNT / 8)
        EACH(j, 2) {
          float &score = scores[4 * n + 2 * h + j];
          score = FOLDS_SCALE ? fast_exp2(fmaf(score, SCALE * LOG2_E, -finite_peak(peak))) : weight(score, peak);
          parts[j] += score;
        }
      const float kept = weight(peaks[h], peak);
      totals[h] = first ? parts[0] + parts[1] : fmaf(totals[h], kept, parts[0] + parts[1]);
      peaks[h] = peak;
      if (!first)
        EACH(e, SUMS / 4)
          EACH(j, 2) sums[4 * e + 2 * h + j] *= kept;
    }
    EACH(i, COUNT / 4) weights[i] = narrow_pair((Element *)0, scores[2 * i], scores[2 * i + 1]);
  }

  INLINE float total(int h) const {
    float total = totals[h];
    EACH(k, 2) total += __shfl_xor_sync(~0u, total, 1 << k);
    return total;
  }
};
