// Dots and convolutions with packed weights on sm_90a. See kernels/wgmma.cu for what the settings mean.
#include <math.h>

#include "cuda/product.h"

typedef struct {
  int groups, row_blocks, teams, tile_n;
  int resident;  // blocks that a multiprocessor holds at once
  int persistent;
  int split, share_rows, share_weights;
  int stages;
} wgmma_settings;

typedef struct {
  bn_product product;
  bn_image image;
  int tap_blocks, blocks, steps;  // blocks of the depth, and the products of 32 bytes in each
} wgmma_problem;

enum { BARRIER_BYTES = 512, MOST_STAGES = 24, RESERVED_BYTES = 1024 };

static int tile_m(const wgmma_settings *settings) { return 64 * settings->groups * settings->row_blocks; }
static int cluster_size(const wgmma_settings *s) { return s->split * s->share_rows * s->share_weights; }
static int accumulators(const wgmma_settings *settings) { return settings->row_blocks * settings->tile_n / 2; }
static int stage_bytes(const wgmma_settings *settings) {
  return (tile_m(settings) + settings->tile_n) * BN_BLOCK_BYTES;
}
static int exchange_bytes(const wgmma_settings *s) { return s->split > 1 ? tile_m(s) * s->tile_n * 4 : 0; }

// Whether the feeding warpgroup hands its registers to the two that multiply.
static bool reallocates(const wgmma_settings *s) { return s->groups * s->teams == 2 && accumulators(s) >= 96; }

static int thread_count(const wgmma_settings *s) { return 128 * s->groups * s->teams + (reallocates(s) ? 128 : 32); }

static int register_limit(const wgmma_settings *settings) {
  int warps_a_quarter = BN_CEIL_DIV(thread_count(settings) / 32 * settings->resident, 4);
  return reallocates(settings) && settings->resident == 1 ? 232 : BN_MIN(248, 512 / warps_a_quarter / 8 * 8);
}

// 0 if the parts cannot be divided among the blocks that split a tile.
static int column_run(const bn_product *product, const wgmma_settings *settings) {
  int run = bn_column_run(product, settings->tile_n);
  while (run >= 2 && accumulators(settings) / run % settings->split) run /= 2;
  return run >= 2 ? run : 0;
}

static bn_dim cluster_count(const bn_product *product, const wgmma_settings *settings) {
  int64_t across = BN_CEIL_DIV(product->columns->min, settings->tile_n) / settings->share_rows;
  return bn_dim_times(bn_dim_ceil_div(product->rows, tile_m(settings) * settings->share_weights), across);
}

// ---- What the copy engine can read

static bool is_within(bn_dim dim, int64_t low, int64_t high) { return dim->min >= low && dim->max <= high; }

static bool windows_fit(const bn_image *image, const bn_dim *taps) {
  for (int i = 0; i < 2; i++) {
    const bn_window *window = &image->window;
    bn_dim last = bn_dim_sub(bn_dim_times(bn_dim_plus(image->results[i], -1), window->stride[i]), window->before[i]);
    if (window->stride[i] > 8 || (taps[i]->max - 1) * window->dilation[i] > 255 ||
        !is_within(window->before[i], -127, 128) ||
        !is_within(bn_dim_sub(bn_dim_plus(last, 1), image->dims[1 + i]), -128, 127) || image->dims[1 + i]->min < 1)
      return false;
  }
  return true;
}

static bool describe_image(const bn_product *product, bn_image *image) {
  bn_dims *dims = product->rows->owner;
  bn_dim zero = bn_dim_of(dims, 0), one = bn_dim_of(dims, 1);
  const bn_axes *rows = &product->a_rows;
  if (rows->rank > 3) return false;
  *image = (bn_image){product->a->buffer, product->a->at.offset, .windows = product->is_conv || rows->rank > 1};
  for (int axis = 0; axis < 3; axis++) {
    int row_axis = axis - 3 + rows->rank;
    image->dims[axis] = product->is_conv ? product->a->dims[axis] : row_axis < 0 ? one : rows->dims[row_axis];
    image->strides[axis] = product->is_conv ? product->a->at.strides[axis]
                           : row_axis < 0   ? zero
                                            : rows->strides[row_axis];
    if (image->dims[axis]->max > INT32_MAX / 2 || (image->dims[axis]->max > 1 && image->strides[axis]->max < 1))
      return false;
  }
  image->dims[3] = product->depth, image->strides[3] = one;
  const bn_node *node = product->group->node;
  image->window = product->is_conv ? node->with.window : (bn_window){{1, 1}, {1, 1}, {zero, zero}, 1};
  for (int i = 0; i < 2; i++) image->results[i] = product->is_conv ? node->dims[1 + i] : image->dims[1 + i];
  return !image->windows || windows_fit(image, product->taps);
}

static bool describe_problem(const bn_cuda *cuda, const bn_group *group, wgmma_problem *problem) {
  bn_product *product = &problem->product;
  if (!cuda->has_wgmma || !bn_describe_product(cuda, group, product) || !product->b->packed ||
      (product->chunk != 8 && !product->tf32) || !bn_dim_is(product->batches, 1) || !bn_rows_are_aligned(product) ||
      !bn_dim_is_constant(product->depth) || product->depth->min < product->chunk ||
      product->rows->max > INT32_MAX / 2 || product->taps[0]->min * product->taps[1]->min < 1 ||
      !describe_image(product, &problem->image))
    return false;
  problem->tap_blocks = (int)BN_CEIL_DIV(product->depth->min, 8 * product->chunk);
  problem->blocks = problem->tap_blocks * (int)(product->taps[0]->min * product->taps[1]->min);
  problem->steps = (int)BN_MIN(4, BN_CEIL_DIV(product->depth->min, 2 * product->chunk));
  return true;
}

// ---- Writing

static void define_instruction(bn_cuda_kernel *kernel, const bn_product *product, int width) {
  bn_text *text = &kernel->body;
  const char *type = product->tf32 ? "tf32" : bn_cuda_type(product->a->buffer->type);
  int sums = width / 2;
  bn_append(text, "#define WGMMA(sums, a, b, adds) asm volatile(\"{.reg .pred p; setp.ne.b32 p, %%%d, 0; ", sums + 2);
  bn_append(text, "wgmma.mma_async.sync.aligned.m64n%dk%d.f32.%s.%s {", width, 2 * product->chunk, type, type);
  for (int i = 0; i < sums; i++) bn_append(text, "%s%%%d", i ? "," : "", i);
  bn_append(text, "}, %%%d, %%%d, p, 1, 1%s;}\" : ", sums, sums + 1, product->tf32 ? "" : ", 0, 0");
  for (int i = 0; i < sums; i++) bn_append(text, "%s\"+f\"(sums[%d])", i ? "," : "", i);
  bn_append(text, " : \"l\"(a), \"l\"(b), \"r\"(adds))\n");
}

static void define_image(bn_cuda_kernel *kernel, const wgmma_problem *problem) {
  const bn_image *image = &problem->image;
  bn_cuda_define(kernel, "IMAGE", bn_cuda_image(kernel, image));
  bn_cuda_define_int(kernel, "WINDOWS", image->windows);
  bn_cuda_define_int(kernel, "TAP_BLOCKS", problem->tap_blocks);
  if (image->windows) bn_define_window(kernel, &image->window, image->results, problem->product.taps);
}

static void write_wgmma(bn_cuda_kernel *kernel, const bn_group *group, const void *chosen) {
  const wgmma_settings *settings = chosen;
  wgmma_problem problem;
  BN_ASSERT(describe_problem(kernel->cuda, group, &problem));
  const bn_product *product = &problem.product;
  bn_tile tile = {tile_m(settings) * settings->share_weights, settings->tile_n, settings->row_blocks, settings->tile_n,
                  column_run(product, settings)};
  tile.parts = accumulators(settings) / tile.run / settings->split;
  tile.spare_registers = BN_MIN(64, register_limit(settings) - accumulators(settings) - 56);
  problem.image.box_rows = tile_m(settings) / settings->share_rows;

  bn_dim clusters = cluster_count(product, settings);
  int at_once = kernel->cuda->processors * settings->resident / cluster_size(settings);
  if (settings->persistent) clusters = bn_dim_min(clusters, bn_dim_of(clusters->owner, at_once));
  kernel->blocks = bn_dim_times(clusters, cluster_size(settings));
  kernel->threads = thread_count(settings);
  kernel->shared = settings->stages * stage_bytes(settings) + exchange_bytes(settings) + BARRIER_BYTES;
  const struct {
    const char *name;
    int value;
  } numbers[] = {{"TILE_M", tile_m(settings)},
                 {"GROUPS", settings->groups},
                 {"TEAMS", settings->teams},
                 {"RESIDENT", settings->resident},
                 {"PERSISTENT", settings->persistent},
                 {"SPLIT", settings->split},
                 {"SHARE_ROWS", settings->share_rows},
                 {"SHARE_WEIGHTS", settings->share_weights},
                 {"STAGES", settings->stages},
                 {"REALLOCATES", reallocates(settings)},
                 {"REFILLS", settings->persistent || BN_CEIL_DIV(problem.blocks, settings->split) > settings->stages},
                 {"BLOCKS", problem.blocks},
                 {"STEPS", problem.steps}};
  bn_cuda_include(kernel, bn_warp_template);
  bn_cuda_include(kernel, bn_hopper_template);
  for (int i = 0; i < BN_COUNT(numbers); i++) bn_cuda_define_int(kernel, numbers[i].name, numbers[i].value);
  define_image(kernel, &problem);
  define_instruction(kernel, product, settings->tile_n);
  bn_pack_product_weights(kernel, product, tile.run, 8 * product->chunk);
  bn_write_tile(kernel, product, &tile);
  bn_cuda_include(kernel, bn_wgmma_template);
}

// ---- Offering

static double estimate(const bn_cuda *cuda, const wgmma_problem *problem, const wgmma_settings *settings) {
  const bn_product *product = &problem->product;
  int cluster = cluster_size(settings), rows = tile_m(settings), columns = settings->tile_n;
  double tiles = (double)cluster_count(product, settings)->typical * cluster;
  double processors = cluster > 2 ? cuda->processors * 10 / 11 / cluster * cluster : cuda->processors;
  double turns = ceil(tiles / processors), blocks = ceil((double)problem->blocks / settings->split);
  // Cycles for one block of the depth, and for one epilogue.
  double multiplying = rows / 64.0 * problem->steps * fmax(columns / 2.0, 16 + columns / 4.0);
  double filled_rows = fmin(rows, (double)product->rows->typical) * problem->steps / 4;
  double fetched = (filled_rows / settings->share_rows + (double)columns / settings->share_weights) * BN_BLOCK_BYTES;
  double copying = fmax(stage_bytes(settings) / 64.0, fetched * fmin(tiles, processors) / 4500);
  double waiting = blocks * turns > settings->stages
                       ? 1100.0 / settings->stages / (settings->persistent ? settings->resident : 1)
                       : 0;
  double block = fmax(fmax(multiplying, copying), waiting) + 0.1 * fmin(multiplying, copying);
  double cost = bn_program_cost(&product->group->program) + 4 + 16.0 / column_run(product, settings);
  double finishing =
      (double)rows * columns / settings->split * cost / (settings->groups * settings->resident > 1 ? 100 : 80);
  if (settings->split > 1) finishing += 300 + exchange_bytes(settings) / 32.0;
  double both = blocks * block + finishing;
  bool overlaps = settings->teams * settings->resident > 1;
  double cycles = both + (turns - 1) * (overlaps ? fmax(blocks * block, finishing) * 1.05 : both + 300);
  return 1.8 + (fmax(cycles, bn_group_bytes(product->group) / 1700) + 0.1 * cycles + (cluster > 1) * 100) / 1750;
}

static void offer_settings(const bn_cuda *cuda, const wgmma_problem *problem, wgmma_settings settings,
                           bn_offers *offers) {
  const bn_product *product = &problem->product;
  int64_t across = BN_CEIL_DIV(product->columns->min, settings.tile_n);
  if (accumulators(&settings) > BN_MIN(128, register_limit(&settings) - 48) || !column_run(product, &settings) ||
      across % settings.share_rows || problem->blocks < 2 * settings.split - 1 ||
      (reallocates(&settings) && settings.resident > 1))
    return;
  int room = (cuda->shared_limit + RESERVED_BYTES) / settings.resident - RESERVED_BYTES - BARRIER_BYTES;
  int blocks = BN_CEIL_DIV(problem->blocks, settings.split),
      wanted = settings.persistent ? 8 : BN_MIN(blocks, MOST_STAGES);
  settings.stages = BN_MIN(wanted, (room - exchange_bytes(&settings)) / stage_bytes(&settings));
  if (settings.stages < BN_MIN(wanted, 3)) return;

  bn_text name = {offers->arena};
  bn_append(&name, "wgmma %dx%d g%d s%d", tile_m(&settings), settings.tile_n, settings.groups, settings.stages);
  if (settings.persistent)
    bn_append(&name, " %s x%d", settings.teams > 1 ? "ping-pong" : "persistent", settings.resident);
  if (settings.split > 1) bn_append(&name, " split %d", settings.split);
  if (settings.share_rows > 1) bn_append(&name, " rows to %d", settings.share_rows);
  if (settings.share_weights > 1) bn_append(&name, " weights to %d", settings.share_weights);
  bn_cuda_offer(offers, &settings, sizeof settings, estimate(cuda, problem, &settings), "%s", name.chars)->rounding =
      settings.split;
}

// One tile for each block, for products too small to fill the GPU twice.
static void offer_single(const bn_cuda *cuda, const wgmma_problem *problem, wgmma_settings settings,
                         bn_offers *offers) {
  static const int clusters[][2] = {{1, 1}, {1, 2}, {1, 4}, {2, 1}, {3, 1}, {4, 1}, {6, 1}, {8, 1}};
  for (int i = 0; i < BN_COUNT(clusters); i++) {
    settings.split = clusters[i][0], settings.share_rows = clusters[i][1];
    int64_t blocks = cluster_count(&problem->product, &settings)->typical * cluster_size(&settings);
    if (blocks <= cuda->processors * (i ? 1 : 2)) offer_settings(cuda, problem, settings, offers);
  }
}

static void offer_persistent(const bn_cuda *cuda, const wgmma_problem *problem, wgmma_settings settings,
                             bn_offers *offers) {
  if (cluster_count(&problem->product, &settings)->typical <= cuda->processors * settings.resident * 3 / 4) return;
  settings.persistent = true;
  offer_settings(cuda, problem, settings, offers);
  if (problem->blocks < 4 || settings.resident > 1) return;
  settings.share_weights = 2;
  offer_settings(cuda, problem, settings, offers);
  settings.share_weights = 1, settings.share_rows = 2;
  offer_settings(cuda, problem, settings, offers);
}

static void offer_wgmma(const bn_cuda *cuda, const bn_group *group, int count, bn_offers *offers) {
  (void)count;
  static const int widths[] = {16, 24, 32, 48, 64, 80, 96, 128, 160, 192, BN_WIDEST_TILE};
  static const wgmma_settings teams[] = {{1, 1, 1}, {2, 1, 1}, {2, 2, 1}, {1, 1, 2}, {1, 2, 2}};
  wgmma_problem problem;
  if (!describe_problem(cuda, group, &problem)) return;
  int first = offers->list.count;
  for (int w = 0; w < BN_COUNT(widths) && (w == 0 || widths[w - 1] < BN_ROUND_UP(problem.product.columns->min, 32));
       w++)
    for (int t = 0; t < BN_COUNT(teams); t++)
      for (int resident = 1; resident <= 2; resident++) {
        wgmma_settings settings = {teams[t].groups, teams[t].row_blocks, teams[t].teams,  widths[w],
                                   resident,        .split = 1,          .share_rows = 1, .share_weights = 1};
        if (settings.teams * settings.row_blocks == 1) offer_single(cuda, &problem, settings, offers);
        if (settings.teams * settings.groups > 1) offer_persistent(cuda, &problem, settings, offers);
      }
  bn_cuda_shortlist(cuda, offers, first, 6);
}

const bn_family bn_cuda_wgmma_family = {offer_wgmma, write_wgmma};
