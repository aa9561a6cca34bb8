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
  float sums[8 * VALUE_STEPS] = {};
  Softmax<WARP_KEYS> softmax;

  INLINE void score(const char *queries, const char *keys, float *scores) const {
    EACH(step, KEY_STEPS) {
      u32 a[4], b[4];
      load_matrices(a, queries + (first_query + lane % 16) * KEY_PITCH + step * 32 + lane / 16 * 16);
      EACH(n, WARP_KEYS / 16) {
        load_matrices(b, keys + (16 * n + lane / 16 * 8 + lane % 8) * KEY_PITCH + step * 32 + lane / 8 % 2 * 16);
        EACH(k, 2) multiply((Element *)0, scores + 8 * n + 4 * k, a, b + 2 * k);
      }
    }
  }

  // `keys` and `values` hold TILE_KEYS rows from `key0` on, with zeros past the last.
  INLINE void attend(const Args &p, const char *queries, const char *keys, const char *values, Index key0) {
    const Index left = KEYS - key0 - set * WARP_KEYS;
    if (left <= 0) return;
    float scores[WARP_KEYS / 2] = {};
    u32 weights[WARP_KEYS / 4];
    score(queries, keys + set * WARP_KEYS * KEY_PITCH, scores);
    softmax.weigh(scores, KEYS % WARP_KEYS ? left : WARP_KEYS, ONE_STEP, sums, weights);
    EACH(n, WARP_KEYS / 16)
      EACH(e, VALUE_STEPS) {
        u32 b[4];
        load_matrices_transposed(
            b, values + (set * WARP_KEYS + 16 * n + lane % 16) * VALUE_PITCH + e * 32 + lane / 16 * 16);
        EACH(k, 2) multiply((Element *)0, sums + 8 * e + 4 * k, weights + 4 * n, b + 2 * k);
      }
  }

  // A share is one set's sums for one query, then its peak and its total.
  INLINE void write_shares(float *shares) {
    EACH(h, 2) {
      float *share = shares + (set * TILE_QUERIES + first_query + lane / 4 + 8 * h) * SHARE_PITCH;
      EACH(e, 2 * VALUE_STEPS) store<2>(share + 8 * e + lane % 4 * 2, sums + 4 * e + 2 * h);
      const float summary[] = {softmax.peaks[h], softmax.total(h)};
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
      const float weight = WARPS_K > 1 ? Softmax<WARP_KEYS>::weight(summaries[set].get(0), peak) : 1;
      const auto share = load<RESULT_LANES>(shares + (set * TILE_QUERIES + row) * SHARE_PITCH + column);
      total = fmaf(summaries[set].get(1), weight, total);
      EACH(j, RESULT_LANES) sums[j] = fmaf(share.get(j), weight, sums[j]);
    }
    EACH(j, RESULT_LANES) sums[j] = normalized(p, sums[j], total);
    store<RESULT_LANES>(at.result(p, query) + column, sums);
  }
}
