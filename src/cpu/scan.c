// Running sums and products. Each unit follows a few neighbouring columns from top to bottom.
#include "cpu/elements.h"

#define WIDTH 64
#define POINTS 2048

typedef struct {
  bn_job base;
  bn_strided x;
} scan_job;

static void offer(const bn_cpu *cpu, const bn_group *groups, int count, bn_offers *offers) {
  (void)count;
  if (groups->kind != BN_SCAN_GROUP) return;
  bn_offer(offers, (bn_tactic){.span = 1, .estimate = bn_cpu_seconds(cpu, 0, bn_group_bytes(groups))}, "scan");
}

static size_t scratch_size(const bn_cpu_kernel *kernel, const int64_t *symbols) {
  (void)kernel, (void)symbols;
  return POINTS * sizeof(int64_t);
}

static bn_job *bind(const bn_cpu_kernel *kernel, bn_arena *arena, const int64_t *symbols) {
  scan_job *job = BN_NEW(arena, scan_job, 1);
  job->x = bn_bind_operand(&kernel->group->operands[0], symbols);
  const int64_t *dims = job->x.dims;
  job->base.units = dims[0] * BN_CEIL_DIV(dims[2], WIDTH);
  job->base.cycles = 4.0 * (double)(dims[0] * dims[1] * dims[2]);
  return &job->base;
}

// Reals run in double, so that a long sum does not drift.
#define SCAN_ROWS(type, running)                                                    \
  for (int64_t r = 0; r < rows; r++) {                                              \
    for (int64_t c = 0; c < width; c++) {                                           \
      type x = ((type *)values)[r * width + c];                                     \
      (running)[c] = row + r == 0 ? x : sums ? (running)[c] + x : (running)[c] * x; \
      ((type *)values)[r * width + c] = (type)(running)[c];                         \
    }                                                                               \
  }

static void scan_strip(const scan_job *job, const bn_worker *worker, int64_t first, int64_t width) {
  const bn_cpu_kernel *kernel = job->base.kernel;
  const bn_buffer *result = kernel->group->result;
  bool sums = kernel->group->node->with.function == BN_ADD_FN;
  int64_t length = job->x.dims[1], inner = job->x.dims[2], integers[WIDTH] = {0};
  double reals[WIDTH] = {0};
  void *values = worker->scratch;
  for (int64_t row = 0; row < length; row += POINTS / width) {
    int64_t rows = BN_MIN(POINTS / width, length - row), at = first + row * inner;
    bn_matrix from = {(void *)bn_operand_at(&job->x, worker, at), job->x.type, inner, 1};
    bn_matrix to = {bn_element(bn_address(worker, result), at, burnish_dtype_size(result->type)), result->type, inner,
                    1};
    bn_read_matrix(kernel->cpu->isa, values, width, from, rows, width);
    switch (bn_widened(job->x.type)) {
      case BURNISH_FLOAT32: SCAN_ROWS(float, reals) break;
      case BURNISH_FLOAT64: SCAN_ROWS(double, reals) break;
      default: SCAN_ROWS(int64_t, integers)
    }
    bn_write_matrix(kernel->cpu->isa, to, (bn_tile){values, width, 1}, rows, width);
  }
}

static void run(const bn_job *base, const bn_worker *worker, int64_t strip) {
  const scan_job *job = (const scan_job *)base;
  int64_t inner = job->x.dims[2], across = BN_CEIL_DIV(inner, WIDTH);
  int64_t column = strip % across * WIDTH;
  scan_strip(job, worker, strip / across * job->x.dims[1] * inner + column, BN_MIN(WIDTH, inner - column));
}

const bn_family bn_scan_family = {sizeof(bn_cpu_kernel), offer, NULL, scratch_size, bind, run};
