// Fused attention: on tensor cores for 16-bit heads of up to 256 elements, and in plain arithmetic for all else.
#include "cuda/attention.h"

#include <math.h>

typedef struct {
  int warps_q, warps_k, warp_keys;
} flash_settings;

typedef struct {
  bn_dim heads, queries, keys, key_size, value_size;  // `heads` counts those of the whole batch
} attention_sizes;

static attention_sizes sizes_of(const bn_group *group) {
  const bn_dim *q = group->operands[0].dims, *v = group->operands[2].dims;
  return (attention_sizes){bn_dim_mul(q[0], q[1]), q[2], v[2], q[3], v[3]};
}

static bool suits_tensor_cores(const bn_group *group) {
  attention_sizes sizes = sizes_of(group);
  return bn_is_half(group->operands[0].buffer->type) && bn_dim_is_constant(sizes.key_size) &&
         bn_dim_is_constant(sizes.value_size) && BN_MIN(sizes.key_size->min, sizes.value_size->min) >= 1 &&
         BN_MAX(sizes.key_size->min, sizes.value_size->min) <= 256;
}

static bool is_aligned(const bn_group *group) {
  bool aligned = true;
  for (int i = 0; i < 3; i++) aligned = aligned && bn_affine_alignment(&group->operands[i].at, 3, 8) == 8;
  return aligned;
}

static void define_operand(bn_cuda_kernel *kernel, const char *name, const bn_group *group, int index) {
  const bn_operand *operand = &group->operands[index];
  bn_dim heads = group->operands[0].dims[1];
  bool shared = heads != operand->dims[1] && bn_dim_is_constant(heads) && bn_dim_is_constant(operand->dims[1]);
  bn_cuda_define_int(kernel, bn_format(kernel->arena, "%s_SERVES", name),
                     shared ? heads->min / operand->dims[1]->min : 1);
  bn_cuda_define(kernel, name, bn_cuda_operand(kernel, operand));
  for (int axis = 0; axis < 4; axis++)
    bn_cuda_define_dim(kernel, bn_format(kernel->arena, "%s_PITCH_%d", name, axis), operand->at.strides[axis]);
}

static void define_operands(bn_cuda_kernel *kernel, const bn_group *group) {
  for (int i = 0; i < 3; i++) define_operand(kernel, (const char *[]){"Q", "K", "V"}[i], group, i);
}

static void define_attention(bn_cuda_kernel *kernel, const bn_group *group) {
  attention_sizes sizes = sizes_of(group);
  bool has_bias = group->operand_count > 3;
  if (has_bias) {
    const bn_affine *bias = &group->operands[3].at;
    int lanes = bn_dim_is(bias->strides[3], 1) ? bn_affine_alignment(bias, 3, bn_power_dividing(sizes.keys, 2)) : 1;
    define_operand(kernel, "BIAS", group, 3);
    bn_cuda_define_int(kernel, "BIAS_LANES", lanes);
  }
  bn_cuda_define_int(kernel, "FOLDS_SCALE", !has_bias && group->node->with.scale > 1e-20);
  bn_instruction scale = {.type = BURNISH_FLOAT32, .real = group->node->with.scale};
  bn_cuda_define(kernel, "SCALE", bn_format(kernel->arena, "(float)%s", bn_literal_source(kernel->arena, &scale)));
  bn_cuda_define(kernel, "Element", bn_cuda_type(group->operands[0].buffer->type));
  bn_cuda_define(kernel, "RESULT", bn_cuda_buffer(kernel, group->result));
  bn_cuda_define_int(kernel, "ZERO_IF_UNDEFINED", group->node->with.zero_if_undefined);
  bn_cuda_define_dim(kernel, "HEADS", group->operands[0].dims[1]);
  bn_cuda_define_dim(kernel, "QUERIES", sizes.queries);
  bn_cuda_define_dim(kernel, "KEYS", sizes.keys);
  bn_cuda_define_dim(kernel, "KEY_SIZE", sizes.key_size);
  bn_cuda_define_dim(kernel, "VALUE_SIZE", sizes.value_size);
  bn_cuda_include(kernel, bn_softmax_template);
}

// ---- Tensor cores

static int padded(bn_dim size) { return (int)BN_ROUND_UP(size->min, 16); }

static int flash_shared_bytes(const attention_sizes *sizes, const flash_settings *settings) {
  int key_pitch = 2 * padded(sizes->key_size) + 16, value_pitch = 2 * padded(sizes->value_size) + 16;
  int keys = settings->warps_k * settings->warp_keys, queries = 16 * settings->warps_q;
  int operands = queries * key_pitch + (sizes->keys->max <= keys ? 1 : 2) * keys * (key_pitch + value_pitch);
  return BN_MAX(operands, settings->warps_k * queries * (padded(sizes->value_size) + 8) * 4);
}

static int flash_registers(const bn_group *group, const flash_settings *settings) {
  return 48 + padded(sizes_of(group).value_size) / 2 + settings->warp_keys / 2 * (group->operand_count > 3 ? 2 : 1);
}

static void write_flash(bn_cuda_kernel *kernel, const bn_group *group, const void *chosen) {
  const flash_settings *settings = chosen;
  attention_sizes sizes = sizes_of(group);
  kernel->threads = 32 * settings->warps_q * settings->warps_k;
  kernel->blocks = bn_dim_mul(sizes.heads, bn_dim_ceil_div(sizes.queries, 16 * settings->warps_q));
  kernel->shared = flash_shared_bytes(&sizes, settings);
  bn_cuda_include(kernel, bn_warp_template);
  bn_cuda_define_int(kernel, "RESIDENT", flash_registers(group, settings) <= 128 ? 512 / kernel->threads : 1);
  bn_cuda_define_int(kernel, "WARPS_Q", settings->warps_q);
  bn_cuda_define_int(kernel, "WARPS_K", settings->warps_k);
  bn_cuda_define_int(kernel, "WARP_KEYS", settings->warp_keys);
  bn_cuda_define_int(kernel, "ONE_STEP", sizes.keys->max <= settings->warps_k * settings->warp_keys);
  bn_cuda_define_int(kernel, "ALIGNED", is_aligned(group));

  bn_cuda_define_int(kernel, "RESULT_LANES", bn_power_dividing(sizes.value_size, 8));
  define_operands(kernel, group);
  define_attention(kernel, group);
  bn_cuda_include(kernel, bn_flash_template);
  bn_cuda_include(kernel, bn_attention_template);
}

static double flash_estimate(const bn_cuda *cuda, const bn_group *group, const flash_settings *settings) {
  attention_sizes sizes = sizes_of(group);
  double keys = (double)sizes.keys->typical, width = padded(sizes.key_size) + padded(sizes.value_size);
  double warps = settings->warps_q * settings->warps_k, steps = ceil(keys / settings->warps_k / settings->warp_keys);
  double blocks = (double)sizes.heads->typical * ceil((double)sizes.queries->typical / 16 / settings->warps_q);
  double per_processor = ceil(blocks / cuda->processors);
  double resident = fmax(1, floor(fmin(cuda->shared_limit / (flash_shared_bytes(&sizes, settings) + 1024.0),
                                       2048.0 / warps / flash_registers(group, settings))));
  // Cycles of one warp, and of a block's copies.
  double attending = steps * (settings->warp_keys * (width / 14 + 6) + 80) + 150, copying = keys * width * 2 / 40;
  double busy = per_processor * fmax(attending * warps / 4, copying);
  double waiting = ceil(per_processor / resident) * (900 + 300 * steps + attending * 1.5 + copying / fmax(1, steps));
  return 1 + (fmax(busy, waiting) + 0.4 * fmin(busy, waiting)) / 1750;
}

static void offer_flash(const bn_cuda *cuda, const bn_group *group, int count, bn_offers *offers) {
  (void)count;
  static const int warps[][2] = {{1, 4}, {1, 8}, {2, 2}, {2, 4}, {4, 1}, {4, 2}, {7, 1}, {8, 1}};
  if (group->kind != BN_ATTENTION_GROUP || !suits_tensor_cores(group)) return;
  attention_sizes sizes = sizes_of(group);
  int first = offers->list.count;
  for (int i = 0; i < BN_COUNT(warps); i++)
    for (int warp_keys = 16; warp_keys <= 128; warp_keys *= 2) {
      flash_settings settings = {warps[i][0], warps[i][1], warp_keys};
      if (flash_shared_bytes(&sizes, &settings) > cuda->shared_limit || flash_registers(group, &settings) > 232)
        continue;
      bn_cuda_offer(offers, &settings, sizeof settings, flash_estimate(cuda, group, &settings), "flash w%dx%d k%d",
                    settings.warps_q, settings.warps_k, warp_keys)
          ->rounding = warp_keys + settings.warps_k;
    }
  bn_cuda_shortlist(cuda, offers, first, 5);
}

const bn_family bn_cuda_attention_family = {offer_flash, write_flash};

// ---- Warpgroups

typedef struct {
  int groups, keys, stages;
} warpgroup_settings;

void bn_define_warpgroup_attention(bn_cuda_kernel *kernel, const bn_group *group, bn_wgmma_form scoring, int keys,
                                   int last_keys) {
  bn_dtype type = group->operands[0].buffer->type;
  bn_cuda_define_int(kernel, "CHUNK_KEYS", keys);
  bn_define_wgmma(kernel, "SCORE", type, keys, scoring);
  bn_define_wgmma(kernel, "SCORE_LAST", type, last_keys, scoring);
  bn_define_wgmma(kernel, "MIX", type, (int)BN_MIN(64, sizes_of(group).value_size->min),
                  BN_HELD_ROWS_TRANSPOSED_COLUMNS);
  define_attention(kernel, group);
  bn_cuda_include(kernel, bn_warpgroup_attention_template);
}

static bool fills_panels(bn_dim size) { return bn_dim_is(size, 32) || bn_dim_is(size, 64) || bn_dim_is(size, 128); }

static int warpgroup_shared_bytes(const attention_sizes *sizes, const warpgroup_settings *settings) {
  int64_t panels = BN_CEIL_DIV(sizes->key_size->min, 64) + BN_CEIL_DIV(sizes->value_size->min, 64);
  int64_t query_rows = 64 * settings->groups * BN_CEIL_DIV(sizes->key_size->min, 64);
  return (int)(settings->stages * settings->keys * panels + query_rows) * BN_BLOCK_BYTES;
}

// The blocks that a multiprocessor can hold.
static int warpgroup_resident(const bn_cuda *cuda, const bn_group *group, const warpgroup_settings *settings) {
  attention_sizes sizes = sizes_of(group);
  int64_t registers = 44 + sizes.value_size->min / 2 + settings->keys * (group->operand_count > 3 ? 9 : 5) / 8;
  int by_registers = registers > 255 ? 0 : (int)(512 / settings->groups / BN_ROUND_UP(registers, 8));
  return BN_MIN(by_registers, cuda->shared_limit / (warpgroup_shared_bytes(&sizes, settings) + 1024));
}

static void write_warpgroups(bn_cuda_kernel *kernel, const bn_group *group, const void *chosen) {
  const warpgroup_settings *settings = chosen;
  attention_sizes sizes = sizes_of(group);
  kernel->threads = 128 * settings->groups;
  kernel->blocks = bn_dim_mul(sizes.heads, bn_dim_ceil_div(sizes.queries, 64 * settings->groups));
  kernel->shared = warpgroup_shared_bytes(&sizes, settings);
  bn_cuda_include(kernel, bn_warp_template);
  bn_cuda_include(kernel, bn_hopper_template);
  bn_cuda_define_int(kernel, "RESIDENT", warpgroup_resident(kernel->cuda, group, settings));
  bn_cuda_define_int(kernel, "STAGES", settings->stages);
  define_operands(kernel, group);
  bn_define_warpgroup_attention(kernel, group, BN_SHARED_OPERANDS, settings->keys, settings->keys);
  bn_cuda_include(kernel, bn_attention_wgmma_template);
}

static void offer_warpgroups(const bn_cuda *cuda, const bn_group *group, int count, bn_offers *offers) {
  (void)count;
  static const warpgroup_settings choices[] = {{1, 64, 2}, {2, 64, 3}, {1, 128, 2}, {2, 128, 2}};
  if (group->kind != BN_ATTENTION_GROUP || !cuda->has_wgmma || !suits_tensor_cores(group) || !is_aligned(group)) return;
  attention_sizes sizes = sizes_of(group);
  if (!fills_panels(sizes.key_size) || !fills_panels(sizes.value_size) || sizes.queries->typical < 64 ||
      sizes.keys->typical <= 128)
    return;
  for (const warpgroup_settings *settings = choices; settings < choices + BN_COUNT(choices); settings++) {
    if (!warpgroup_resident(cuda, group, settings)) continue;
    double microseconds =
        0.75 * flash_estimate(cuda, group, &(flash_settings){4 * settings->groups, 1, settings->keys});
    bn_cuda_offer(offers, settings, sizeof *settings, microseconds, "flash wgmma g%d k%d", settings->groups,
                  settings->keys)
        ->rounding = settings->keys;
  }
}

const bn_family bn_cuda_warpgroup_attention_family = {offer_warpgroups, write_warpgroups};

// ---- Plain arithmetic

static void write_plain(bn_cuda_kernel *kernel, const bn_group *group, const void *settings) {
  attention_sizes sizes = sizes_of(group);
  int warp_queries = *(const int *)settings, pieces = (int)BN_MIN(4, BN_CEIL_DIV(sizes.value_size->max, 32));
  kernel->threads = 128;
  kernel->blocks = bn_dim_mul(sizes.heads, bn_dim_mul(bn_dim_ceil_div(sizes.queries, 4 * warp_queries),
                                                      bn_dim_ceil_div(sizes.value_size, 32 * pieces)));
  bn_cuda_define_int(kernel, "WARP_QUERIES", warp_queries);
  bn_cuda_define_int(kernel, "PIECES", pieces);
  define_operands(kernel, group);
  define_attention(kernel, group);
  bn_cuda_include(kernel, bn_attention_plain_template);
}

static void offer_plain(const bn_cuda *cuda, const bn_group *group, int count, bn_offers *offers) {
  (void)count;
  if (group->kind != BN_ATTENTION_GROUP || suits_tensor_cores(group)) return;
  attention_sizes sizes = sizes_of(group);
  for (int queries = 2; queries <= 8; queries *= 4) {
    double blocks = (double)(sizes.heads->typical * BN_CEIL_DIV(sizes.queries->typical, 4 * queries));
    double microseconds = ceil(blocks / (4 * cuda->processors)) * (double)sizes.keys->typical * (queries + 4) / 100;
    bn_cuda_offer(offers, &queries, sizeof queries, 2 + microseconds, "attention q%d", queries);
  }
}

const bn_family bn_cuda_plain_attention_family = {offer_plain, write_plain};
