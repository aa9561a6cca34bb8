// The running FUNCTION along the middle axis of X [OUTER, LENGTH, INNER]. TEAM threads, 1 or a warp, share a line.
INLINE Wide combine(Wide a, Wide b) { return FUNCTION; }

KERNEL(1) {
  begin_kernel(p);
  wait_for_inputs(p);
  const Index line = (Index)blockIdx.x * (THREADS / TEAM) + threadIdx.x / TEAM;
  if (line >= LINES) return;
  const Index start = over(line, INNER) * LENGTH * INNER + modulo(line, INNER);
  const int member = threadIdx.x % TEAM;
  Wide carried = IDENTITY;
#pragma unroll 4
  for (Index first = 0; first < LENGTH; first += TEAM) {
    const bool inside = first + member < LENGTH;
    const Index at = start + (first + member) * INNER;
    Wide value = inside ? (Wide)widen(X[at]) : IDENTITY;
    UNROLL
    for (int distance = 1; distance < TEAM; distance *= 2) {
      const Wide earlier = __shfl_up_sync(~0u, value, distance);
      if (member >= distance) value = combine(earlier, value);
    }
    value = combine(carried, value);
    if (inside) store<1>(RESULT + at, &value);
    carried = TEAM > 1 ? __shfl_sync(~0u, value, TEAM - 1) : value;
  }
}
