// The places of each line of X [OUTER, LENGTH, INNER] in sorted order. A block sorts one line in RESULT, by a bitonic
// network whose comparisons all point one way, so that places past the end can simply be skipped.
template <class Value>
INLINE bool is_less(Value a, Value b) {
  return a < b || (a == a && b != b);
}

KERNEL(1) {
  begin_kernel(p);
  wait_for_inputs(p);
  const Index start = over(blockIdx.x, INNER) * LENGTH * INNER + modulo(blockIdx.x, INNER);
  i64 *places = RESULT + start;
  for (Index i = threadIdx.x; i < LENGTH; i += THREADS) places[i * INNER] = i;
  for (i64 run = 1; run < LENGTH; run *= 2) {
    for (i64 gap = run; gap > 0; gap /= 2) {
      __syncthreads();
      for (i64 pair = threadIdx.x;; pair += THREADS) {
        const i64 low = 2 * pair - (pair & (gap - 1)), high = low ^ (gap == run ? 2 * gap - 1 : gap);
        if (low >= LENGTH) break;
        if (high >= LENGTH) continue;
        const i64 first = places[low * INNER], second = places[high * INNER];
        const auto a = widen((X)[start + first * INNER]), b = widen((X)[start + second * INNER]);
        const bool ahead = DESCENDING ? is_less(b, a) : is_less(a, b),
                   behind = DESCENDING ? is_less(a, b) : is_less(b, a);
        if (ahead || (!behind && first < second)) continue;
        places[low * INNER] = second;
        places[high * INNER] = first;
      }
    }
  }
}
