// Attention over 16-bit operands in global memory. The keys and values pass through two stages, or fit in one.
enum { STAGE_BYTES = TILE_KEYS * (KEY_PITCH + VALUE_PITCH) };

template <int COUNT, int SIZE, int PITCH>
INLINE void load_rows(char *to, const Element *from, Index stride, Index first, Index limit) {
  constexpr int CHUNKS = PITCH / 16 - 1;
  EACH(pass, (COUNT * CHUNKS + THREADS - 1) / THREADS) {
    const u32 i = threadIdx.x + pass * THREADS;
    const int row = i / CHUNKS, column = i % CHUNKS * 8;
    if (COUNT * CHUNKS % THREADS == 0 || row < COUNT)
      copy_chunk<ALIGNED>(to + row * PITCH + column * 2, from, (first + row) * stride + column, 1,
                          first + row < limit ? SIZE - column : 0);
  }
}

KERNEL(RESIDENT) {
  begin_kernel(p);
  const Head at = head_of_block(p, ceil_over(QUERIES, TILE_QUERIES));
  const auto stage = [](Index step) { return shared + TILE_QUERIES * KEY_PITCH + (step & 1) * STAGE_BYTES; };
  const auto load_step = [&](Index step) {
    load_rows<TILE_KEYS, KEY_SIZE, KEY_PITCH>(stage(step), OF_HEAD(K, at), K_PITCH_2, step * TILE_KEYS, KEYS);
    load_rows<TILE_KEYS, VALUE_SIZE, VALUE_PITCH>(stage(step) + TILE_KEYS * KEY_PITCH, OF_HEAD(V, at), V_PITCH_2,
                                                  step * TILE_KEYS, KEYS);
    commit_copies();
  };
  wait_for_inputs(p);
  load_rows<TILE_QUERIES, KEY_SIZE, KEY_PITCH>(shared, OF_HEAD(Q, at), Q_PITCH_2, at.tile * TILE_QUERIES, QUERIES);
  load_step(0);

  Attender attender;
  const Index query0 = at.tile * TILE_QUERIES + attender.first_query;
  const Index steps = ONE_STEP || KEYS == 0 ? 1 : ceil_over(KEYS, TILE_KEYS);
#pragma unroll 1
  for (Index step = 0; step < steps; step++) {
    attender.softmax.fetch_biases(p, at, query0, step * TILE_KEYS + attender.set * WARP_KEYS);
    wait_for_copies<0>();
    __syncthreads();
    if (step + 1 < steps) load_step(step + 1);
    if (query0 < QUERIES)
      attender.attend(p, shared, stage(step), stage(step) + TILE_KEYS * KEY_PITCH, step * TILE_KEYS);
  }
  __syncthreads();
  attender.write_shares((float *)shared);
  __syncthreads();
  merge_shares(p, at, (float *)shared);
}
