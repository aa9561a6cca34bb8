// A block of a loop kernel is rows of TEAM threads that fold together, each thread repeated for COLUMNS columns.
// The column changes fastest.

// Gives every thread of a team the fold of the team's values, in a fixed order.
template <int LANES, class T, class Function>
INLINE void fold_team(T *values, Function function) {
  constexpr int SPAN = COLUMNS * TEAM;
  UNROLL
  for (int distance = COLUMNS; distance < least(SPAN, 32); distance *= 2)
    EACH(j, LANES) {
      const T other = __shfl_xor_sync(~0u, values[j], distance);
      values[j] = threadIdx.x & distance ? function(other, values[j]) : function(values[j], other);
    }
  if constexpr (TEAM > 1 && SPAN > 32) {
    constexpr int WARPS = SPAN / 32;
    __shared__ T parts[THREADS / 32][LANES][COLUMNS];
    const int warp = threadIdx.x / 32, column = threadIdx.x % COLUMNS, first = warp / WARPS * WARPS;
    // Each call passes a lambda of its own, so it has its own `parts`.
    if (threadIdx.x % 32 < COLUMNS)
      EACH(j, LANES) parts[warp][j][column] = values[j];
    __syncthreads();
    EACH(j, LANES) {
      values[j] = parts[first][j][column];
      UNROLL
      for (int w = 1; w < WARPS; w++) values[j] = function(values[j], parts[first + w][j][column]);
    }
  }
}
