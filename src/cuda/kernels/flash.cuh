// Attention on tensor cores, over operands in shared memory. A warp takes 16 queries and WARP_KEYS keys at a time.
// WARPS_Q warps divide a block's queries, and WARPS_K such sets divide the keys.
enum {
  KEY_STEPS = (KEY_SIZE + 15) / 16,
  VALUE_STEPS = (VALUE_SIZE + 15) / 16,
  // Rows have 16 bytes to spare, so that eight of them fall in different banks.
  KEY_PITCH = KEY_STEPS * 32 + 16,
  VALUE_PITCH = VALUE_STEPS * 32 + 16,
  TILE_QUERIES = 16 * WARPS_Q,
  TILE_KEYS = WARP_KEYS * WARPS_K,
  SHARE_PITCH = 16 * VALUE_STEPS + 8,
};

struct Attender {
  const int lane = threadIdx.x % 32, set = threadIdx.x / 32 / WARPS_Q, first_query = threadIdx.x / 32 % WARPS_Q * 16;
  float sums[2 * VALUE_STEPS][4] = {}, peaks[2] = {-INFINITY, -INFINITY}, totals[2] = {};
  float biases[WARP_KEYS / 8][4];

  INLINE void fetch_biases(const Args &p, const Head &at, Index key0) {
#ifdef BIAS
    EACH(h, 2) {
      const Index query = least<Index>(at.tile * TILE_QUERIES + first_query + lane / 4 + 8 * h, QUERIES - 1);
      const float *row = OF_HEAD(BIAS, at) + query * BIAS_PITCH_2;
      EACH(n, WARP_KEYS / 8) UNROLL for (int j = 0; j < 2; j += BIAS_LANES) {
        const Index key = key0 + set * WARP_KEYS + 8 * n + lane % 4 * 2 + j;
        const auto pack = load_if<BIAS_LANES>(KEYS % TILE_KEYS == 0 || key < KEYS, row + key * BIAS_PITCH_3);
        EACH(k, BIAS_LANES) biases[n][2 * h + j + k] = pack.get(k);
      }
    }
#endif
  }

  INLINE void score(const char *queries, const char *keys, float (*scores)[4]) const {
    EACH(step, KEY_STEPS) {
      u32 a[4], b[4];
      load_matrices(a, queries + (first_query + lane % 16) * KEY_PITCH + step * 32 + lane / 16 * 16);
      EACH(n, WARP_KEYS / 16) {
        load_matrices(b, keys + (16 * n + lane / 16 * 8 + lane % 8) * KEY_PITCH + step * 32 + lane / 8 % 2 * 16);
        EACH(k, 2) multiply((Element *)0, scores[2 * n + k], a, b + 2 * k);
      }
    }
  }

  // Turns scores into weights, and rescales what came before to the new peaks.
  INLINE void weigh(float (*scores)[4]) {
    EACH(h, 2) {
      float peak = peaks[h], total = 0;
      EACH(n, WARP_KEYS / 8) peak = fmaxf(peak, fmaxf(scores[n][2 * h], scores[n][2 * h + 1]));
      EACH(k, 2) peak = fmaxf(peak, __shfl_xor_sync(~0u, peak, 1 << k));
      EACH(n, WARP_KEYS / 8) EACH(j, 2) total += scores[n][2 * h + j] = weight_of<true>(scores[n][2 * h + j], peak);
      const float kept = weight_of<true>(peaks[h], peak);
      totals[h] = ONE_STEP ? total : fmaf(totals[h], kept, total);
      peaks[h] = peak;
      if (!ONE_STEP) EACH(e, 2 * VALUE_STEPS) EACH(j, 2) sums[e][2 * h + j] *= kept;
    }
  }

  // `keys` and `values` hold TILE_KEYS rows from `key0` on, with zeros past the last.
  INLINE void attend(const Args &p, const char *queries, const char *keys, const char *values, Index key0) {
    const Index left = KEYS - key0 - set * WARP_KEYS;
    if (left <= 0) return;
    float scores[WARP_KEYS / 8][4] = {};
    score(queries, keys + set * WARP_KEYS * KEY_PITCH, scores);
    EACH(n, WARP_KEYS / 8) EACH(j, 4) {
#ifdef BIAS
      scores[n][j] = fmaf(scores[n][j], SCALE, biases[n][j]);
#else
      scores[n][j] *= SCALE;
#endif
    }
    if (KEYS % WARP_KEYS && left < WARP_KEYS)
      EACH(n, WARP_KEYS / 8) EACH(j, 4) if (8 * n + lane % 4 * 2 + j % 2 >= left) scores[n][j] = -INFINITY;
    weigh(scores);
    EACH(n, WARP_KEYS / 16) {
      u32 a[4], b[4];
      EACH(j, 4) a[j] = narrow_pair((Element *)0, scores[2 * n + j / 2][j % 2 * 2], scores[2 * n + j / 2][j % 2 * 2 + 1]);
      EACH(e, VALUE_STEPS) {
        load_matrices_transposed(b, values + (set * WARP_KEYS + 16 * n + lane % 16) * VALUE_PITCH + e * 32 + lane / 16 * 16);
        EACH(k, 2) multiply((Element *)0, sums[2 * e + k], a, b + 2 * k);
      }
    }
  }

  // A share is one set's sums for one query, then its peak and its total.
  INLINE void write_shares(float *shares) {
    EACH(h, 2) {
      float *share = shares + (set * TILE_QUERIES + first_query + lane / 4 + 8 * h) * SHARE_PITCH;
      EACH(e, 2 * VALUE_STEPS) store<2>(share + 8 * e + lane % 4 * 2, sums[e] + 2 * h);
      EACH(k, 2) totals[h] += __shfl_xor_sync(~0u, totals[h], 1 << k);
      const float summary[] = {peaks[h], totals[h]};
      if (lane % 4 == 0) store<2>(share + 16 * VALUE_STEPS, summary);
    }
  }
};

// Merges the sets' shares, and stores the result in whole rows.
INLINE void merge_shares(const Args &p, const Head &at, const float *shares) {
  constexpr int PIECES = VALUE_SIZE / RESULT_LANES, ATTENDERS = 32 * WARPS_Q * WARPS_K;
  EACH(pass, (TILE_QUERIES * PIECES + ATTENDERS - 1) / ATTENDERS) {
    const u32 i = threadIdx.x + pass * ATTENDERS, row = i / PIECES, column = i % PIECES * RESULT_LANES;
    const Index query = at.tile * TILE_QUERIES + row;
    if (row >= TILE_QUERIES || query >= QUERIES) break;
    Pack<float, 2> summaries[WARPS_K];
    float peak = -INFINITY, total = 0, sums[RESULT_LANES] = {};
    EACH(set, WARPS_K) {
      summaries[set] = load<2>(shares + (set * TILE_QUERIES + row) * SHARE_PITCH + 16 * VALUE_STEPS);
      peak = fmaxf(peak, summaries[set].get(0));
    }
    EACH(set, WARPS_K) {
      const float weight = WARPS_K > 1 ? weight_of<true>(summaries[set].get(0), peak) : 1;
      const auto share = load<RESULT_LANES>(shares + (set * TILE_QUERIES + row) * SHARE_PITCH + column);
      total = fmaf(summaries[set].get(1), weight, total);
      EACH(j, RESULT_LANES) sums[j] = fmaf(share.get(j), weight, sums[j]);
    }
    EACH(j, RESULT_LANES) sums[j] = normalized(p, sums[j], total);
    store<RESULT_LANES>(at.result(p, query) + column, sums);
  }
}
