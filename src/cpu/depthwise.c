// Depthwise convolutions. A unit of work is a band of an image's rows over a strip of channels.
#include "cpu/epilogue.h"
#include "cpu/geometry.h"

// A strip's weights and a window's worth of its input rows stay in the first-level cache.
#define STRIP 128
// A band has about this many pixels.
#define BAND 512
#define MAX_LANES 16

typedef struct {
  bn_cpu_kernel base;
  bn_epilogue epilogue;
  bool by_channels;  // threads share a small image by its channels, not its rows
} depthwise_kernel;

typedef struct {
  bn_geometry shape;
  int64_t band_rows;
  size_t widened, scratch;
} depthwise_layout;

typedef struct {
  bn_job base;
  depthwise_layout layout;
  bn_bound_epilogue epilogue;
  int64_t bands, strips;
} depthwise_job;

bool bn_is_depthwise(const bn_cpu *cpu, const bn_group *group) {
  const bn_operand *weights = &group->operands[1];
  if (group->kind != BN_CONV_GROUP || !weights->packed) return false;
  int64_t groups = group->node->with.window.groups, size = weights->dims[3]->min;
  return size > 0 && cpu->isa->lanes % size == 0 && (groups > 1 || size == 1) &&
         bn_dim_is(weights->dims[0], groups * size);
}

static int64_t channels_of(const bn_geometry *shape) { return shape->groups * shape->channels; }

static void offer(const bn_cpu *cpu, const bn_group *groups, int count, bn_offers *offers) {
  (void)count;
  if (!bn_is_depthwise(cpu, groups)) return;
  double seconds = bn_cpu_seconds(cpu, 2 * bn_group_flops(groups), bn_group_bytes(groups));
  bn_offer(offers, (bn_tactic){.span = 1, .estimate = seconds}, "depthwise");
  bn_geometry shape = bn_geometry_of(groups, NULL);
  if (cpu->threads > 1 && shape.rows <= BAND && channels_of(&shape) > STRIP)
    bn_offer(offers, (bn_tactic){.span = 1, .estimate = 1.001 * seconds, .settings = {true}}, "depthwise by channels");
}

static void pack_vector(const bn_cpu_kernel *kernel, float *packed, const void *source, int64_t vector) {
  const bn_isa *isa = kernel->cpu->isa;
  bn_geometry shape = bn_geometry_of(kernel->group, NULL);
  int64_t first = vector * isa->lanes, size = shape.channels, count = BN_MIN(isa->lanes, channels_of(&shape) - first);
  float *to = packed + first * shape.y.taps * shape.x.taps * size, panel[MAX_LANES * MAX_LANES];
  for (int64_t tap = 0; tap < shape.y.taps * shape.x.taps; tap++) {
    bn_pack_panel(isa, panel, bn_tap_matrix(&shape, source, tap, 0, first), size, count);
    for (int64_t turn = 0; turn < size; turn++) {
      float *factors = to + ((tap / shape.x.taps * size + turn) * shape.x.taps + tap % shape.x.taps) * isa->lanes;
      for (int64_t lane = 0; lane < isa->lanes; lane++) factors[lane] = panel[(lane ^ turn) % size * isa->lanes + lane];
    }
  }
}

static void prepare(bn_cpu_kernel *base, bn_arena *arena, const bn_tactic *tactic, bn_weights *weights) {
  ((depthwise_kernel *)base)->by_channels = tactic->settings[0];
  ((depthwise_kernel *)base)->epilogue = bn_split_epilogue(base->cpu, arena, base->group);
  bn_geometry shape = bn_geometry_of(base->group, NULL);
  int64_t lanes = base->cpu->isa->lanes, vectors = BN_CEIL_DIV(channels_of(&shape), lanes);
  bn_pack_weights(base, arena, weights, "depthwise", vectors * lanes * shape.y.taps * shape.x.taps * shape.channels,
                  (bn_packing_round[]){{pack_vector, vectors}, {0}});
}

static depthwise_layout layout_of(const bn_cpu_kernel *kernel, const int64_t *symbols) {
  depthwise_layout l = {bn_geometry_of(kernel->group, symbols)};
  const bn_conv_axis *y = &l.shape.y, *x = &l.shape.x;
  int64_t strip = BN_MIN(STRIP, channels_of(&l.shape));
  l.band_rows = BN_MIN(y->out_size, BN_CEIL_DIV(BAND, BN_MAX(1, x->out_size)));
  l.scratch = bn_epilogue_scratch(&((const depthwise_kernel *)kernel)->epilogue, l.band_rows * x->out_size * strip);
  int64_t inputs = BN_MIN(y->size, l.band_rows * y->stride + (y->taps - 1) * y->dilation) * x->size * strip;
  l.widened = bn_reserve(&l.scratch, l.shape.input.type == BURNISH_FLOAT32 ? 0 : inputs * sizeof(float));
  return l;
}

static size_t scratch_size(const bn_cpu_kernel *kernel, const int64_t *symbols) {
  return layout_of(kernel, symbols).scratch;
}

static bn_job *bind(const bn_cpu_kernel *kernel, bn_arena *arena, const int64_t *symbols) {
  depthwise_job *job = BN_NEW(arena, depthwise_job, 1);
  job->layout = layout_of(kernel, symbols);
  job->epilogue = bn_bind_epilogue(&((const depthwise_kernel *)kernel)->epilogue, arena, symbols);
  const bn_geometry *shape = &job->layout.shape;
  int64_t images = shape->input.dims[0];
  bool by_channels = ((const depthwise_kernel *)kernel)->by_channels;
  int64_t lanes = kernel->cpu->isa->lanes, all = BN_CEIL_DIV(channels_of(shape), lanes);
  job->strips =
      by_channels ? bn_block_count(kernel->cpu, all, STRIP / lanes, 1, images) : BN_CEIL_DIV(all, STRIP / lanes);
  job->bands = bn_block_count(kernel->cpu, shape->y.out_size, job->layout.band_rows, 1,
                              images * (by_channels ? job->strips : 1));
  job->base.units = images * job->bands * job->strips;
  double vectors = (double)(shape->rows * all);
  job->base.cycles = vectors * (double)(shape->y.taps * shape->x.taps * shape->channels + 4);
  return &job->base;
}

// Widens the input rows that `conv` needs into the scratch, and has it read them there.
static void widen_input(const depthwise_job *job, const bn_worker *worker, bn_depthwise *conv) {
  const bn_strided *input = &job->layout.shape.input;
  bn_conv_axis *y = &conv->y, *x = &conv->x;
  int64_t top = conv->first_row * y->stride - y->before, columns = conv->finish.columns;
  int64_t first = BN_MAX(0, top),
          end = BN_MIN(y->size, top + (conv->rows - 1) * y->stride + (y->taps - 1) * y->dilation + 1);
  float *widened = (float *)(worker->scratch + job->layout.widened);
  for (int64_t row = first; row < end; row++) {
    bn_matrix from = {bn_element(conv->input, conv->origin + row * y->step, input->element_size), input->type, x->step,
                      1};
    bn_read_matrix(job->base.kernel->cpu->isa, widened + (row - first) * x->size * columns, columns, from, x->size,
                   columns);
  }
  x->step = columns;
  y->step = x->size * columns;
  conv->input = widened;
  conv->origin = -first * y->step;
}

static void convolve(const depthwise_job *job, const bn_worker *worker, int64_t image, int64_t first_row, int64_t rows,
                     int64_t strip) {
  const bn_cpu_kernel *kernel = job->base.kernel;
  const bn_geometry *shape = &job->layout.shape;
  int64_t lanes = kernel->cpu->isa->lanes, vectors = BN_CEIL_DIV(channels_of(shape), lanes);
  int64_t channel = bn_part_start(vectors, job->strips, strip) * lanes;
  int64_t end = BN_MIN(channels_of(shape), bn_part_start(vectors, job->strips, strip + 1) * lanes);
  int64_t pixel = (image * shape->y.out_size + first_row) * shape->x.out_size;
  bn_depthwise conv = {.y = shape->y,
                       .x = shape->x,
                       .input = bn_operand_at(&shape->input, worker, 0),
                       .origin = image * shape->image_step + channel,
                       .weights = kernel->weights + channel * shape->y.taps * shape->x.taps * shape->channels,
                       .group_size = (int)shape->channels,
                       .first_row = first_row,
                       .rows = rows,
                       .finish = bn_begin_block(&job->epilogue, worker, pixel, channel, end - channel)};
  if (shape->input.type != BURNISH_FLOAT32) widen_input(job, worker, &conv);
  kernel->cpu->isa->depthwise(&conv);
  bn_end_block(&job->epilogue, worker, &conv.finish, pixel, rows * shape->x.out_size, channel);
}

static void run(const bn_job *base, const bn_worker *worker, int64_t unit) {
  const depthwise_job *job = (const depthwise_job *)base;
  int64_t height = job->layout.shape.y.out_size;
  int64_t band = unit / job->strips % job->bands, row = bn_part_start(height, job->bands, band);
  convolve(job, worker, unit / job->strips / job->bands, row, bn_part_start(height, job->bands, band + 1) - row,
           unit % job->strips);
}

static void run_lines(const bn_job *base, const bn_worker *worker, int64_t first, int64_t end) {
  const depthwise_job *job = (const depthwise_job *)base;
  int64_t height = job->layout.shape.y.out_size;
  for (int64_t line = first, rows; line < end; line += rows) {
    rows = BN_MIN(BN_MIN(end - line, height - line % height), job->layout.band_rows);
    for (int64_t strip = 0; strip < job->strips; strip++)
      convolve(job, worker, line / height, line % height, rows, strip);
  }
}

const bn_family bn_depthwise_family = {sizeof(depthwise_kernel), offer, prepare, scratch_size, bind, run, run_lines};
