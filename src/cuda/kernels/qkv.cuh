// Finishes a tile of queries, keys and values by attending over them, so that they never reach global memory. A tile
// has all the tokens of a sequence and all three parts of a head, or SLICES x 3 blocks of a cluster divide those.
// Queries stay in registers. Keys and values go to shared memory, in rows of 128 bytes that are swizzled like a block.
enum { HEAD_RUNS = KEY_SIZE / 32, FULL_CHUNKS = (KEY_ROWS - 1) / CHUNK_KEYS, QUERY = 0, KEY = 1, VALUE = 2 };
typedef u32 Queries[ROW_BLOCKS][KEY_SIZE / 4];

INLINE char *row_at(int role, int row) { return stage_at(STAGES) + ((role - KEY) * KEY_ROWS + row) * 128; }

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

INLINE void share_row(const Args &p, int role, int token, int chunk, Pack<Element, 8> pack) {
  if (token >= KEY_ROWS) return;
  // Later rows belong to the next sequence, whose NaN would survive a weight of 0.
  if (token >= KEYS) pack = {};
  char *to = row_at(role, token) + (chunk ^ token % 8) * 16;
  if (SPREAD == 1)
    *(Pack<Element, 8> *)to = pack;
  else
    EACH(slice, SLICES) send<4>(slice * SPREAD, to, pack.pairs, exchanged());
}

INLINE void distribute(const Args &p, const Work &work, int token0, const Sums &sums, Finisher<64> &finisher,
                       Queries &queries) {
  EACH(part, PARTS) {
    const int half = part % 2, block = part / 2 % ROW_BLOCKS, run = part / 2 / ROW_BLOCKS % HEAD_RUNS;
    const int role = SPREAD > 1 ? work.rank % SPREAD : part / 2 / ROW_BLOCKS / HEAD_RUNS;
    float products[8], results[8];
    take_part(sums, part, products);
    finisher.visit(p, part, [&](Epilogue &stage, Index row, Index column, int, bool) {
      stage.finish(p, row, column, products, results);
    });
    finisher.advance(p, part);
    Pack<Element, 8> pack;
    pack.set(results);
    if (role == QUERY) {
      transpose_quad(pack.pairs);
      EACH(i, 4) queries[block][8 * run + 2 * i + half] = pack.pairs[i];
    } else {
      share_row(p, role, token0 + 64 * block + 8 * half + threadIdx.x % 32 / 4, 4 * run + threadIdx.x % 4, pack);
    }
  }
}

template <class T>
INLINE void store_row(T *to, const float *values, bool live) {
  if constexpr (is_half<T>) {
    EACH(run, HEAD_RUNS) {
      Pack<T, 8> pack;
      pack.set(values + 8 * run);
      transpose_quad(pack.pairs);
      if (live) ((Pack<T, 8> *)to)[4 * run + threadIdx.x % 4] = pack;
    }
  } else if (live) {
    EACH(e, VALUE_SIZE / 8) store<2>(to + 8 * e + threadIdx.x % 4 * 2, values + 2 * e);
  }
}

template <int COUNT>
INLINE void attend_chunk(const Args &p, int chunk, u32 *queries, Softmax<CHUNK_KEYS> &softmax,
                         float (&sums)[VALUE_SIZE / 2]) {
  const u64 keys = describe_block(row_at(KEY, chunk * CHUNK_KEYS));
  const u64 values = describe_block(row_at(VALUE, chunk * CHUNK_KEYS));
  float scores[COUNT / 2];
  u32 weights[COUNT / 4];
  EACH(i, KEY_SIZE / 4) pin(queries[i]);
  EACH(i, COUNT / 2) pin(scores[i] = 0);
  begin_products();
  EACH(step, KEY_SIZE / 16) {
    if constexpr (COUNT == CHUNK_KEYS)
      SCORE(scores, (queries + 4 * step), keys + 2 * step);
    else
      SCORE_LAST(scores, (queries + 4 * step), keys + 2 * step);
  }
  commit_products();
  wait_for_products<0>();
  EACH(i, COUNT / 2) pin(scores[i]);
  softmax.weigh(scores, KEYS - chunk * CHUNK_KEYS, FULL_CHUNKS == 0, sums, weights);
  EACH(i, COUNT / 4) pin(weights[i]);
  EACH(i, VALUE_SIZE / 2) pin(sums[i]);
  begin_products();
  EACH(step, COUNT / 16) MIX(sums, (weights + 4 * step), values + 128 * step);
  commit_products();
  wait_for_products<0>();
  EACH(i, VALUE_SIZE / 2) pin(sums[i]);
}

INLINE void attend(const Args &p, const Head &at, int query0, u32 *queries, Softmax<CHUNK_KEYS> &softmax, bool live) {
  float sums[VALUE_SIZE / 2] = {};
  if (!EARLY_BIAS) softmax.fetch_biases(p, at, query0, 0);
#pragma unroll 1
  for (int chunk = 0; chunk < FULL_CHUNKS; chunk++) {
    attend_chunk<CHUNK_KEYS>(p, chunk, queries, softmax, sums);
    softmax.fetch_biases(p, at, query0, (chunk + 1) * CHUNK_KEYS);
  }
  attend_chunk<KEY_ROWS - FULL_CHUNKS * CHUNK_KEYS>(p, FULL_CHUNKS, queries, softmax, sums);
  EACH(h, 2) {
    const Index query = query0 + 8 * h + threadIdx.x % 32 / 4;
    const float total = softmax.total(h);
    float results[VALUE_SIZE / 4];
    EACH(i, VALUE_SIZE / 4) results[i] = normalized(p, sums[i / 2 * 4 + 2 * h + i % 2], total);
    store_row(at.result(p, query), results, live && query < QUERIES);
  }
}

INLINE void consume(const Args &p, const Work &work, int group) {
  const int role = work.rank % SPREAD, token0 = work.slice() * TILE_M + warp_row(group);
  if (PERSISTENT) wait_for_inputs(p);
  for (int turn = 0; work.has(turn); turn++) {
    const Head at = {least<Index>(work.row_tile(turn), ROW_TILES - 1), over(work.column(turn), 3 * KEY_SIZE)};
    Finisher<64> finisher(0, work.row(p, turn) + warp_row(group),
                          at.head * KEY_SIZE + (SPREAD > 1 ? ROLE_COLUMN(role) : 0));
    Softmax<CHUNK_KEYS> softmaxes[ROW_BLOCKS];
    finisher.begin_constants(p);
    if (!PERSISTENT) wait_for_inputs(p);
    finisher.begin(p);
    if (EARLY_BIAS && role == QUERY) softmaxes[0].fetch_biases(p, at, token0, 0);
    Sums sums;
    multiply_tile(work, turn, group, sums);

    Queries queries;
    if (turn) named_sync(1, TEAM_THREADS);
    distribute(p, work, token0, sums, finisher, queries);
    if (SPREAD > 1 && role == QUERY) barrier_wait(exchanged(), 0);
    report_arrivals();
    if (role != QUERY) return;
    publish_shared();
    if (SPREAD == 1) named_sync(1, TEAM_THREADS);
    EACH(block, ROW_BLOCKS)
      attend(p, at, token0 + 64 * block, queries[block], softmaxes[block], work.row_tile(turn) < ROW_TILES);
  }
}
