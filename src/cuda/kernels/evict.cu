// Reads p.memory, for timing other kernels with a cold cache.
KERNEL(1) {
  wait_for_inputs(p);
  u32 seen = 0;
#pragma unroll 4
  for (i64 i = blockIdx.x * THREADS + threadIdx.x; i < p.size / 16; i += gridDim.x * THREADS) {
    const uint4 words = p.memory[i];
    seen ^= words.x ^ words.y ^ words.z ^ words.w;
  }
  // A use of the values, so that the loads stay.
  if (seen == 0x9e3779b9) __nanosleep(1);
}
