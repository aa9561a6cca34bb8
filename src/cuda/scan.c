// Running sums and products.
#include "cuda/program.h"

static void offer_scan(const bn_cuda *cuda, const bn_group *group, int count, bn_offers *offers) {
  (void)count;
  if (group->kind != BN_SCAN_GROUP) return;
  const bn_dim *dims = group->operands[0].dims;
  bool many_columns = dims[2]->typical >= 8 && dims[0]->typical * dims[2]->typical >= 32 * cuda->processors;
  int team = many_columns || dims[1]->typical < 8 ? 1 : 32;
  bn_cuda_offer(offers, &team, sizeof team, 1.5 + bn_group_bytes(group) * 1e-6, "scan by %d", team);
}

static void write_scan(bn_cuda_kernel *kernel, const bn_group *group, const void *settings) {
  int team = *(const int *)settings;
  const bn_dim *dims = group->operands[0].dims;
  bn_dim lines = bn_dim_mul(dims[0], dims[2]);
  bn_dtype type = bn_widened(group->result->type);
  bn_instruction identity = bn_identity(group->node->with.function, type);
  kernel->threads = 128;
  kernel->blocks = bn_dim_ceil_div(lines, kernel->threads / team);
  bn_cuda_define_int(kernel, "TEAM", team);
  bn_cuda_define_dim(kernel, "LINES", lines);
  bn_cuda_define_dim(kernel, "LENGTH", dims[1]);
  bn_cuda_define_dim(kernel, "INNER", dims[2]);
  bn_cuda_define(kernel, "X", bn_cuda_operand(kernel, &group->operands[0]));
  bn_cuda_define(kernel, "RESULT", bn_cuda_buffer(kernel, group->result));
  bn_cuda_define(kernel, "Wide", bn_cuda_type(type));
  bn_cuda_define(kernel, "FUNCTION", bn_function_source(group->node->with.function, type));
  bn_cuda_define(kernel, "IDENTITY", bn_format(kernel->arena, "(Wide)%s", bn_literal_source(kernel->arena, &identity)));
  bn_cuda_include(kernel, bn_scan_template);
}

const bn_family bn_cuda_scan_family = {offer_scan, write_scan};
