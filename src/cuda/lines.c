// Sorting and scattering along the middle axis of [outer, length, inner].
#include "cuda/program.h"

static void offer_sort(const bn_cuda *cuda, const bn_group *group, int count, bn_offers *offers) {
  (void)cuda, (void)count;
  if (group->kind != BN_SORT_GROUP) return;
  int threads = BN_MAX(bn_power_covering(group->operands[0].dims[1]->typical / 2, 1024), 32);
  bn_cuda_offer(offers, &threads, sizeof threads, 3 + bn_group_bytes(group) * 3e-5, "bitonic sort by %d", threads);
}

static void write_sort(bn_cuda_kernel *kernel, const bn_group *group, const void *settings) {
  const bn_dim *dims = group->operands[0].dims;
  kernel->threads = *(const int *)settings;
  kernel->blocks = bn_dim_mul(dims[0], dims[2]);
  bn_cuda_define_int(kernel, "DESCENDING", group->node->with.descending);
  bn_cuda_define_dim(kernel, "LENGTH", dims[1]);
  bn_cuda_define_dim(kernel, "INNER", dims[2]);
  bn_cuda_define(kernel, "X", bn_cuda_operand(kernel, &group->operands[0]));
  bn_cuda_define(kernel, "RESULT", bn_cuda_buffer(kernel, group->result));
  bn_cuda_include(kernel, bn_sort_template);
}

// Each part of a line reads all the line's indices, so a line is cut up only while that fills the device.
static void offer_scatter(const bn_cuda *cuda, const bn_group *group, int count, bn_offers *offers) {
  (void)count;
  if (group->kind != BN_SCATTER_GROUP) return;
  const bn_dim *dims = group->node->dims;
  int64_t lines = BN_MAX(dims[0]->typical * dims[2]->typical, 1), most = (int64_t)cuda->processors * 2048 / lines;
  int parts = (int)BN_MAX(BN_MIN(most, dims[1]->typical), 1);
  bn_cuda_offer(offers, &parts, sizeof parts, 2 + bn_group_bytes(group) * 1e-6, "scatter in %d parts", parts);
}

// Defines NAME(outer, row, column) as an element of the operand.
static void define_element(bn_cuda_kernel *kernel, const char *name, const bn_operand *operand) {
  const char *strides[3], *start = bn_cuda_operand(kernel, operand);
  for (int axis = 0; axis < 3; axis++) strides[axis] = bn_cuda_dim(kernel, operand->at.strides[axis]);
  bn_append(&kernel->body, "#define %s(outer, row, column) (%s)[(outer) * %s + (row) * %s + (column) * %s]\n", name,
            start, strides[0], strides[1], strides[2]);
}

static void write_scatter(bn_cuda_kernel *kernel, const bn_group *group, const void *settings) {
  const bn_dim *dims = group->node->dims;
  int parts = *(const int *)settings;
  bn_function function = group->node->with.function;
  bn_dtype type = group->result->type == BURNISH_BOOL ? BURNISH_INT64 : bn_widened(group->result->type);
  kernel->threads = 256;
  kernel->blocks = bn_dim_ceil_div(bn_dim_times(bn_dim_mul(dims[0], dims[2]), parts), kernel->threads);
  bn_cuda_define_int(kernel, "PARTS", parts);
  bn_cuda_define_int(kernel, "HAS_START", group->operand_count == 3);
  bn_cuda_define_dim(kernel, "OUTER", dims[0]);
  bn_cuda_define_dim(kernel, "LENGTH", dims[1]);
  bn_cuda_define_dim(kernel, "INNER", dims[2]);
  bn_cuda_define_dim(kernel, "UPDATE_COUNT", group->operands[1].dims[1]);
  define_element(kernel, "INDEX", &group->operands[0]);
  define_element(kernel, "UPDATE", &group->operands[1]);
  define_element(kernel, "START", &group->operands[group->operand_count - 1]);
  bn_cuda_define(kernel, "RESULT", bn_cuda_buffer(kernel, group->result));
  bn_cuda_define(kernel, "FAULT", bn_cuda_fault(kernel, group));
  bn_cuda_define(kernel, "Wide", bn_cuda_type(type));
  bn_cuda_define(kernel, "FUNCTION", function == BN_COPY_FN ? "b" : bn_function_source(function, type));
  bn_cuda_include(kernel, bn_scatter_template);
}

const bn_family bn_cuda_sort_family = {offer_sort, write_sort}, bn_cuda_scatter_family = {offer_scatter, write_scatter};
