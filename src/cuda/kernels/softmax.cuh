// The running softmax of attention, which both of its kernels use.

// exp(score - peak). A peak of -infinity means that no key has counted yet.
template <bool ROUGH>
INLINE float weight_of(float score, float peak) {
  const float excess = score - (peak == -INFINITY ? 0 : peak);
  return ROUGH ? fast_exp(excess) : expf(excess);
}

// A row's total is 0 if every key is masked, and NaN if a score is.
INLINE float normalized(const Args &p, float sum, float total) {
  return total > 0 ? sum * (1 / total) : ZERO_IF_UNDEFINED || KEYS == 0 ? 0 : NAN;
}

// A block's place: each head has `tiles` of them.
struct Head {
  Index batch, head, tile;
  INLINE Head(const Args &p, Index tiles)
      : batch(over(over(blockIdx.x, tiles), HEADS)),
        head(modulo(over(blockIdx.x, tiles), HEADS)),
        tile(modulo(blockIdx.x, tiles)) {}
  INLINE auto *result(const Args &p, Index query) const { return RESULT + ((batch * QUERIES + query) * HEADS + head) * VALUE_SIZE; }
};
#define OF_HEAD(operand, at) (operand + ((at).batch * operand##_PITCH_0 + (at).head * operand##_PITCH_1))
