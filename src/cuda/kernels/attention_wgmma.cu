// Attention over 16-bit operands in global memory on sm_90a, for long sequences. Chunks of keys and values pass through
// STAGES stages. A chunk that the bias hides from all the block's queries is not multiplied.
enum {
  KEYS_BYTES = (KEY_SIZE + 63) / 64 * PANEL_BYTES,
  STAGE_BYTES = KEYS_BYTES + (VALUE_SIZE + 63) / 64 * PANEL_BYTES
};

template <int SIZE>
INLINE void load_panels(const Args &p, char *to, const Element *from, Index stride, Index key0) {
  constexpr int CHUNKS = SIZE / 8, PASS_ROWS = THREADS / CHUNKS;
  const int chunk = threadIdx.x % CHUNKS, row0 = threadIdx.x / CHUNKS;
  to += chunk / 8 * PANEL_BYTES + row0 * 128 + (chunk % 8 ^ row0 % 8) * 16;
  EACH(pass, CHUNK_KEYS / PASS_ROWS) {
    const Index key = key0 + row0 + pass * PASS_ROWS;
    copy_chunk<true>(to + pass * PASS_ROWS * 128, from, key * stride + chunk * 8, 1, key < KEYS ? 8 : 0);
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
  const Head at = head_of_block(p, ceil_over(QUERIES, THREADS / 2));
  const Index query0 = at.tile * (THREADS / 2) + threadIdx.x / 32 * 16, steps = ceil_over(KEYS, CHUNK_KEYS);
  const auto stage = [](Index step) { return shared + (u32)step % STAGES * STAGE_BYTES; };
  const auto load_step = [&](Index step) {
    if (step < steps) {
      load_panels<KEY_SIZE>(p, stage(step), OF_HEAD(K, at), K_PITCH_2, step * CHUNK_KEYS);
      load_panels<VALUE_SIZE>(p, stage(step) + KEYS_BYTES, OF_HEAD(V, at), V_PITCH_2, step * CHUNK_KEYS);
    }
    commit_copies();
  };
  wait_for_inputs(p);
  EACH(step, STAGES - 1) load_step(step);
  u32 queries[KEY_SIZE / 4];
  EACH(i, KEY_SIZE / 4) {
    const Index query = least<Index>(query0 + i % 2 * 8 + threadIdx.x % 32 / 4, QUERIES - 1);
    queries[i] = load<2>(OF_HEAD(Q, at) + query * Q_PITCH_2 + i / 2 * 8 + threadIdx.x % 4 * 2).pairs[0];
  }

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
  store_results(p, at, query0, softmax, sums, true);
}
