// Takes tensor-core accumulators through the Epilogue. A thread holds sums[ROW_BLOCKS][WIDTH / 2]: in each block, rows
// lane / 4 and 8 further on, and runs of RUN columns. A part is one run of one row.
typedef float Sums[ROW_BLOCKS][WIDTH / 2];

INLINE void take_part(const Sums &sums, int part, float *values) {
  const int half = part % 2, block = part / 2 % ROW_BLOCKS, run = part / 2 / ROW_BLOCKS;
  EACH(j, RUN) values[j] = sums[block][2 * RUN * run + j / 2 * 4 + 2 * half + j % 2];
}

// Finishes PARTS parts from `first` on, with the operands of AHEAD of them in flight.
template <int BLOCK_PITCH>
struct Finisher {
  Index batch, row0, column0;
  int first;
  Epilogue stages[AHEAD][RUN / LANES];

  // `row` and `column` are where the warp's accumulators begin.
  INLINE Finisher(Index batch, Index row, Index column, int first = 0)
      : batch(batch), row0(row + threadIdx.x % 32 / 4), column0(column + threadIdx.x % 4 * RUN), first(first) {}

  // Places outside the product repeat the last one inside, so that only stores need a condition.
  template <class Visitor>
  INLINE void visit(const Args &p, int index, Visitor visitor) {
    const u32 part = first + index;
    const Index row = row0 + part % 2 * 8 + part / 2 % ROW_BLOCKS * BLOCK_PITCH;
    EACH(piece, RUN / LANES) {
      const Index column = column0 + part / 2 / ROW_BLOCKS * 4 * RUN + piece * LANES;
      const bool has_row = WHOLE_ROWS || row < ROWS, has_column = WHOLE_COLUMNS || column < COLUMNS;
      visitor(stages[index % AHEAD][piece], (has_row ? row : ROWS - 1) + (IS_CONV ? 0 : batch * ROWS),
              (has_column ? column : COLUMNS - LANES) + (IS_CONV ? batch * COLUMNS : 0), piece, has_row && has_column);
    }
  }

  INLINE void fetch_constants(const Args &p, int from = 0, int count = AHEAD) {
    EACH(i, count) visit(p, from + i, [&](Epilogue &stage, Index row, Index column, int, bool) {
      stage.fetch_constants(p, row, column);
    });
  }

  INLINE void fetch(const Args &p, int from = 0, int count = AHEAD) {
    EACH(i, count) visit(p, from + i, [&](Epilogue &stage, Index row, Index column, int, bool) {
      stage.fetch(p, row, column);
    });
  }

  // `source(index, values)` gives the sums of a part.
  template <class Source>
  INLINE void finish(const Args &p, Source source) {
    EACH(index, PARTS) {
      float values[RUN];
      source(index, values);
      visit(p, index, [&](Epilogue &stage, Index row, Index column, int piece, bool live) {
        stage.finish(p, row, column, values + piece * LANES, live);
      });
      // Two rows at a time, which share what depends on the column alone.
      if (index % 2 && index - 1 + AHEAD < PARTS) {
        fetch_constants(p, index - 1 + AHEAD, least(2, PARTS - (index - 1 + AHEAD)));
        fetch(p, index - 1 + AHEAD, least(2, PARTS - (index - 1 + AHEAD)));
      }
    }
  }
};
