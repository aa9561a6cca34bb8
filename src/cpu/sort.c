// Sorting. Each unit is one line. When only the first few are wanted, elements that cannot be among them are dropped
// as they are read.
#include <math.h>

#include "cpu/cpu.h"

enum { LEAST_BATCH = 256, SHORT_RUN = 8 };

// Keys order as unsigned numbers.
typedef struct {
  uint64_t key;
  int64_t place;
} item;

typedef struct {
  bn_job base;
  bn_strided x;
  int64_t wanted, capacity;
} sort_job;

static void offer(const bn_cpu *cpu, const bn_group *groups, int count, bn_offers *offers) {
  (void)count;
  if (groups->kind != BN_SORT_GROUP) return;
  bn_offer(offers, (bn_tactic){.span = 1, .estimate = bn_cpu_seconds(cpu, 0, 20 * bn_group_bytes(groups))},
           "merge sort");
}

static int64_t capacity_of(const bn_group *group, const int64_t *symbols) {
  return BN_MIN(bn_size_at(group->operands[0].dims[1], symbols),
                2 * bn_size_at(group->node->with.value, symbols) + LEAST_BATCH);
}

static size_t scratch_size(const bn_cpu_kernel *kernel, const int64_t *symbols) {
  return 2 * capacity_of(kernel->group, symbols) * sizeof(item);
}

static bn_job *bind(const bn_cpu_kernel *kernel, bn_arena *arena, const int64_t *symbols) {
  sort_job *job = BN_NEW(arena, sort_job, 1);
  job->x = bn_bind_operand(&kernel->group->operands[0], symbols);
  job->wanted = bn_size_at(kernel->group->node->with.value, symbols);
  job->capacity = capacity_of(kernel->group, symbols);
  job->base.units = job->x.dims[0] * job->x.dims[2];
  job->base.cycles = 30.0 * (double)(job->base.units * job->x.dims[1]);
  return &job->base;
}

static uint64_t key_of(bn_dtype type, const void *data, int64_t index) {
  const uint64_t sign = (uint64_t)1 << 63;
  if (!bn_is_float(type)) return (uint64_t)bn_read_integer(type, data, index) ^ (bn_is_unsigned(type) ? 0 : sign);
  union {
    double value;
    uint64_t bits;
  } real = {(type == BURNISH_FLOAT32 ? ((const float *)data)[index] : bn_read_real(type, data, index)) + 0.0};  // no -0
  return isnan(real.value) ? UINT64_MAX : real.bits & sign ? ~real.bits : real.bits | sign;
}

static void sort_items(item *items, item *spare, int64_t count) {
  if (count <= SHORT_RUN) {
    for (int64_t i = 1; i < count; i++) {
      const item moved = items[i];
      int64_t place = i;
      for (; place > 0 && items[place - 1].key > moved.key; place--) items[place] = items[place - 1];
      items[place] = moved;
    }
    return;
  }
  const int64_t half = count / 2;
  sort_items(items, spare, half);
  sort_items(items + half, spare, count - half);
  for (int64_t i = 0; i < half; i++) spare[i] = items[i];
  const item *left = spare, *right = items + half, *end = items + count;
  while (left < spare + half) {
    const bool takes_right = right < end && right->key < left->key;
    *items++ = *(takes_right ? right : left);
    right += takes_right;
    left += !takes_right;
  }
}

static void run(const bn_job *base, const bn_worker *worker, int64_t line) {
  const sort_job *job = (const sort_job *)base;
  const bn_group *group = base->kernel->group;
  const int64_t length = job->x.dims[1], inner = job->x.dims[2], start = line / inner * length * inner + line % inner;
  const void *x = bn_operand_at(&job->x, worker, start);
  const uint64_t flip = group->node->with.descending ? UINT64_MAX : 0;
  item *items = (item *)worker->scratch, *spare = items + job->capacity;
  int64_t count = 0;
  bool has_limit = false;
  for (int64_t place = 0; job->wanted && place < length; place++) {
    if (count == job->capacity) {
      sort_items(items, spare, count);
      count = job->wanted;
      has_limit = true;
    }
    items[count] = (item){key_of(job->x.type, x, place * inner) ^ flip, place};
    count += !has_limit || items[count].key < items[job->wanted - 1].key;
  }
  sort_items(items, spare, count);
  int64_t *result = (int64_t *)worker->addresses[group->result->index] + start;
  for (int64_t i = 0; i < job->wanted; i++) result[i * inner] = items[i].place;
}

const bn_family bn_sort_family = {sizeof(bn_cpu_kernel), offer, NULL, scratch_size, bind, run};
