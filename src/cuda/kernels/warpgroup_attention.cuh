// Attention with wgmma. A warpgroup takes 64 queries. Keys and values lie in shared memory in panels of
// CHUNK_KEYS swizzled rows by 64 elements.
enum { PANEL_BYTES = CHUNK_KEYS * 128 };

// Word i of lane j in each four lanes becomes word j of lane i.
INLINE void transpose_quad(u32 *words) {
  EACH(k, 2)
    EACH(i, 4)
      if (!(i >> k & 1)) {
        const bool upper = threadIdx.x >> k & 1;
        const u32 other = __shfl_xor_sync(~0u, upper ? words[i] : words[i + (1 << k)], 1 << k);
        words[i] = upper ? other : words[i];
        words[i + (1 << k)] = upper ? words[i + (1 << k)] : other;
      }
}

// Takes COUNT keys, of which `left` or more are real. `queries(step)` gives the first operand of SCORE. Calls
// `meanwhile` once the softmax is done with its biases. Never call this in a loop with the queries in registers:
// NVRTC 13.0 then gives those registers to the weights.
template <int COUNT, class Queries, class Meanwhile>
INLINE void attend_chunk(Queries queries, const char *keys, const char *values, Index left, bool first,
                         Softmax<CHUNK_KEYS> &softmax, float (&sums)[VALUE_SIZE / 2], Meanwhile meanwhile) {
  const u64 key_rows = describe_block(keys), value_rows = describe_block(values);
  float scores[COUNT / 2];
  u32 weights[COUNT / 4];

  EACH(i, COUNT / 2) pin(scores[i] = 0);
  begin_products();
  EACH(step, KEY_SIZE / 16) {
    const u64 rows = key_rows + step / 4 * (PANEL_BYTES / 16) + step % 4 * 2;
    if constexpr (COUNT == CHUNK_KEYS)
      SCORE(scores, queries(step), rows);
    else
      SCORE_LAST(scores, queries(step), rows);
  }
  commit_products();
  wait_for_products<0>();
  EACH(i, COUNT / 2) pin(scores[i]);
  softmax.weigh(scores, left, first, sums, weights);
  EACH(i, COUNT / 4) pin(weights[i]);
  EACH(i, VALUE_SIZE / 2) pin(sums[i]);
  begin_products();
  EACH(step, COUNT / 16)
    EACH(panel, (VALUE_SIZE + 63) / 64)
      MIX((sums + 32 * panel), (weights + 4 * step), value_rows + panel * (PANEL_BYTES / 16) + 128 * step);
  commit_products();
  meanwhile();
  wait_for_products<0>();
  EACH(i, VALUE_SIZE / 2) pin(sums[i]);
}

template <class T>
INLINE void store_row(T *to, const float *values, bool live) {
  if constexpr (is_half<T>) {
    EACH(run, VALUE_SIZE / 32) {
      Pack<T, 8> pack;
      pack.set(values + 8 * run);
      transpose_quad(pack.pairs);
      if (live) ((Pack<T, 8> *)to)[4 * run + threadIdx.x % 4] = pack;
    }
  } else if (live) {
    EACH(e, VALUE_SIZE / 8) store<2>(to + 8 * e + threadIdx.x % 4 * 2, values + 2 * e);
  }
}

INLINE void store_results(const Args &p, const Head &at, Index query0, const Softmax<CHUNK_KEYS> &softmax,
                          const float *sums, bool live) {
  EACH(h, 2) {
    const Index query = query0 + 8 * h + threadIdx.x % 32 / 4;
    const float total = softmax.total(h);
    float results[VALUE_SIZE / 4];
    EACH(i, VALUE_SIZE / 4) results[i] = normalized(p, sums[i / 2 * 4 + 2 * h + i % 2], total);
    store_row(at.result(p, query), results, live && query < QUERIES);
  }
}
