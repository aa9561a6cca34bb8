// Attention over 16-bit operands in global memory on sm_90a, for long sequences. Chunks of keys and values pass through
// STAGES stages. A chunk that the bias hides from all the block's queries is not multiplied.
enum {
  TILE_QUERIES = THREADS / 2,
  KEYS_BYTES = (KEY_SIZE + 63) / 64 * PANEL_BYTES,
  STAGE_BYTES = KEYS_BYTES + (VALUE_SIZE + 63) / 64 * PANEL_BYTES
};

// Fills panels of ROWS rows from row `first` on, with zeros from `limit` on.
template <int ROWS, int SIZE>
INLINE void load_panels(char *to, const Element *from, Index stride, Index first, Index limit) {
  constexpr int CHUNKS = SIZE / 8, PASS_ROWS = THREADS / CHUNKS;
  const int chunk = threadIdx.x % CHUNKS, row0 = threadIdx.x / CHUNKS;
  to += (chunk / 8 * ROWS + row0) * 128 + (chunk % 8 ^ row0 % 8) * 16;
  EACH(pass, ROWS / PASS_ROWS) {
    const Index row = first + row0 + pass * PASS_ROWS;
    copy_chunk<true>(to + pass * PASS_ROWS * 128, from, row * stride + chunk * 8, 1, row < limit ? 8 : 0);
  }
}

// Waits for the whole block.
INLINE bool is_hidden(const Softmax<CHUNK_KEYS> &softmax) {
#ifdef BIAS
  float top = -INFINITY;
  EACH(i, CHUNK_KEYS / 2) top = max_or_nan(top, softmax.biases[i]);
  return __syncthreads_and(top == -INFINITY);
#else
  __syncthreads();
  return false;
#endif
}

KERNEL(RESIDENT) {
  begin_kernel(p);
  const Head at = head_of_block(p, ceil_over(QUERIES, TILE_QUERIES));
  const Index query0 = at.tile * TILE_QUERIES + threadIdx.x / 32 * 16, steps = ceil_over(KEYS, CHUNK_KEYS);
  const auto stage = [](Index step) { return shared + (u32)step % STAGES * STAGE_BYTES; };
  const auto load_step = [&](Index step) {
    if (step < steps) {
      load_panels<CHUNK_KEYS, KEY_SIZE>(stage(step), OF_HEAD(K, at), K_PITCH_2, step * CHUNK_KEYS, KEYS);
      load_panels<CHUNK_KEYS, VALUE_SIZE>(stage(step) + KEYS_BYTES, OF_HEAD(V, at), V_PITCH_2, step * CHUNK_KEYS, KEYS);
    }
    commit_copies();
  };
  wait_for_inputs(p);
  char *const query_panels = shared + STAGES * STAGE_BYTES;
  load_panels<TILE_QUERIES, KEY_SIZE>(query_panels, OF_HEAD(Q, at), Q_PITCH_2, at.tile * TILE_QUERIES, QUERIES);
  EACH(step, STAGES - 1) load_step(step);
  const u64 query_rows = describe_block(query_panels + __shfl_sync(~0u, threadIdx.x / 128, 0) * 64 * 128);
  const auto queries = [&](int step) { return query_rows + step / 4 * (TILE_QUERIES * 8) + step % 4 * 2; };

  Softmax<CHUNK_KEYS> softmax;
  float sums[VALUE_SIZE / 2] = {};
  softmax.fetch_biases(p, at, query0, 0);
#pragma unroll 1
  for (Index step = 0; step < steps; step++) {
    wait_for_copies<STAGES - 2>();
    publish_shared();
    const bool hidden = is_hidden(softmax);
    load_step(step + STAGES - 1);
    const auto fetch_next = [&] { softmax.fetch_biases(p, at, query0, (step + 1) * CHUNK_KEYS); };
    const Index left = KEYS % CHUNK_KEYS ? KEYS - step * CHUNK_KEYS : CHUNK_KEYS;
    if (hidden)
      fetch_next();
    else
      attend_chunk<CHUNK_KEYS>(queries, stage(step), stage(step) + KEYS_BYTES, left, false, softmax, sums, fetch_next);
  }
  wait_for_copies<0>();
  store_results(p, at, query0, softmax, sums, true);
}
