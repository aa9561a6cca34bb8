// RESULT [OUTER, LENGTH, INNER] is START with each UPDATE combined in at its INDEX. A thread owns every PARTS-th place
// of a line and applies its updates in order, so repeated indices give the same bits on every run. Without a start the
// indices are all different, and the threads share out the updates instead.
INLINE Wide combine(Wide a, Wide b) {
  typedef Wide T;
  return FUNCTION;
}

KERNEL(1) {
  begin_kernel(p);
  wait_for_inputs(p);
  const i64 thread = (i64)blockIdx.x * THREADS + threadIdx.x, columns = INNER;
  if (thread >= (i64)OUTER * PARTS * columns) return;
  const i64 column = thread % columns, part = thread / columns % PARTS, outer = thread / columns / PARTS;
  const auto line = RESULT + outer * LENGTH * columns + column;
  if (HAS_START) {
    for (i64 row = part; row < LENGTH; row += PARTS) line[row * columns] = START(outer, row, column);
  }
#pragma unroll 8
  for (i64 row = HAS_START ? 0 : part; row < UPDATE_COUNT; row += HAS_START ? 1 : PARTS) {
    const i64 place = checked_index(INDEX(outer, row, column), LENGTH, true, FAULT);
    if (HAS_START && (u64)place % PARTS != part) continue;
    const Wide update = widen(UPDATE(outer, row, column));
    const Wide value = HAS_START ? combine(widen(line[place * columns]), update) : update;
    store<1>(line + place * columns, &value);
  }
}
