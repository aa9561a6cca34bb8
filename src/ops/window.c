#include "ops/window.h"

// Keeps a window's span, the product of two of these, far from overflow.
#define LARGEST_STEP ((int64_t)1 << 30)

static int64_t entry(const bn_call *call, const char *name, int count, int index, int64_t least, int64_t fallback) {
  bn_ints list = bn_ints_attribute(call, name);
  if (!list.count) return fallback;
  BN_REQUIRE(list.count == count, "attribute '%s' has %d values, but needs %d", name, list.count, count);
  int64_t value = list.at[index];
  BN_REQUIRE(value >= least && value <= LARGEST_STEP, "attribute '%s' cannot hold %lld", name, (long long)value);
  return value;
}

bn_slides bn_read_slides(const bn_call *call, int count, const bn_dim *kernel) {
  BN_REQUIRE(count >= 1 && count <= BN_MAX_SPATIAL, "it has %d spatial axes, but takes 1 to %d", count, BN_MAX_SPATIAL);
  bn_slides slides = {count, bn_choice_attribute(call, "auto_pad", "NOTSET SAME_UPPER SAME_LOWER VALID")};
  for (int i = 0; i < count; i++) {
    bn_slide *s = &slides.axes[i];
    int64_t size = kernel ? bn_dim_fix(kernel[i]) : 0;
    s->kernel = entry(call, "kernel_shape", count, i, 1, size);
    BN_REQUIRE(!kernel || s->kernel == size, "attribute 'kernel_shape' differs from the shape of the weights");
    BN_REQUIRE(s->kernel >= 1 && s->kernel <= LARGEST_STEP, "a kernel cannot have the size %lld", (long long)s->kernel);
    s->stride = entry(call, "strides", count, i, 1, 1);
    s->dilation = entry(call, "dilations", count, i, 1, 1);
    bool given = slides.padding == BN_GIVEN_PADDING;
    s->before = bn_int(call->graph, given ? entry(call, "pads", 2 * count, i, 0, 0) : 0);
    s->after = bn_int(call->graph, given ? entry(call, "pads", 2 * count, count + i, 0, 0) : 0);
  }
  return slides;
}

// The padding after an axis of that size that the last window needs; negative if it ends before the axis does.
static bn_dim overhang(const bn_slide *s, bn_dim size) {
  bn_dim reach = bn_dim_plus(bn_dim_times(s->size, s->stride), bn_span(s) - s->stride);
  return bn_dim_sub(reach, bn_dim_add(size, s->before));
}

void bn_fit_slides(bn_slides *slides, const bn_dim *sizes, bool ceil_mode) {
  for (int i = 0; i < slides->count; i++) {
    bn_slide *s = &slides->axes[i];
    bn_dims *dims = sizes[i]->owner;
    if (slides->padding == BN_SAME_UPPER || slides->padding == BN_SAME_LOWER) {
      s->size = bn_dim_ceil_div(sizes[i], s->stride);
      bn_dim total = bn_dim_max(overhang(s, sizes[i]), bn_dim_of(dims, 0));
      s->before = bn_dim_div(bn_dim_plus(total, slides->padding == BN_SAME_LOWER), bn_dim_of(dims, 2));
      s->after = bn_dim_sub(total, s->before);
      continue;
    }
    bn_dim end = bn_dim_add(sizes[i], s->before), starts = bn_dim_plus(bn_dim_add(end, s->after), 1 - bn_span(s));
    s->size = bn_dim_ceil_div(bn_dim_plus(starts, ceil_mode ? s->stride - 1 : 0), s->stride);
    // A window may hang over the end, but not start there.
    if (ceil_mode) s->size = bn_dim_min(s->size, bn_dim_ceil_div(end, s->stride));
    BN_REQUIRE(bn_claim_at_most(bn_dim_of(dims, 0), s->size), "a window of %lld does not fit in a spatial axis of %s",
               (long long)bn_span(s), bn_format_dim(sizes[i]));
  }
}

bn_node *bn_slide_over(bn_node *x, const bn_slides *slides, bn_node *value) {
  bn_dim before[BN_MAX_RANK], after[BN_MAX_RANK];
  bn_view_axis axes[BN_MAX_RANK];
  for (int i = 0; i < x->rank; i++) {
    before[i] = after[i] = bn_int(x->graph, 0);
    axes[i] = (bn_view_axis){x->dims[i], i, 1};
  }
  for (int i = 0; i < slides->count; i++) {
    const bn_slide *s = &slides->axes[i];
    before[2 + i] = s->before;
    after[2 + i] = bn_dim_max(overhang(s, x->dims[2 + i]), bn_int(x->graph, 0));
    axes[2 + i] = (bn_view_axis){s->size, 2 + i, s->stride};
    axes[x->rank + i] = (bn_view_axis){bn_int(x->graph, s->kernel), 2 + i, s->dilation};
  }
  return bn_view(bn_pad(x, before, after, value), x->rank + slides->count, axes, NULL);
}
