// Moves permutations towards the outputs, where most meet their inverse. A convolution is channels-last between two
// permutations, so this is what keeps a whole network channels-last.
#include "passes/position.h"
#include "passes/rewrite.h"

enum { EPILOGUE_STEPS = 6 };

// The order of a node's axes that walks memory forwards.
typedef struct {
  int rank;
  int order[BN_MAX_RANK], inverse[BN_MAX_RANK];
  bool moves_last;  // the axis that is dense in memory is not the node's last
} layout;

static bool lies_before(const bn_view_axis *a, const bn_view_axis *b) {
  return a->from != b->from ? a->from < b->from : a->step * a->step > b->step * b->step;
}

// False unless `node` is a view, repeating nothing, whose axes are out of their order in memory.
static bool find_layout(const bn_node *node, layout *found) {
  if (node->kind != BN_VIEW || node->inputs[0]->constant) return false;
  const bn_view_axis *axes = node->with.axes;
  bool shuffled = false;
  int last = -1;
  for (int axis = 0; axis < node->rank; axis++) {
    const bool single = bn_dim_is(node->dims[axis], 1);
    if (axes[axis].from < 0 && !single) return false;
    int place = axis;
    for (; place > 0 && lies_before(&axes[axis], &axes[found->order[place - 1]]); place--) {
      found->order[place] = found->order[place - 1];
      shuffled |= !single;
    }
    found->order[place] = axis;
    if (!single) last = axis;
  }
  found->rank = node->rank;
  found->moves_last = shuffled && found->order[node->rank - 1] != last;
  for (int place = 0; place < node->rank; place++) found->inverse[found->order[place]] = place;
  return shuffled;
}

// Whether the node could be the end of a product's epilogue, which stores in the product's order.
static bool ends_product(const bn_node *node, int steps) {
  if (node->uses > 1 || !steps) return false;
  bool ends = bn_is_product(node);
  for (int i = 0; (bn_is_elementwise(node) || bn_is_relayout(node)) && i < node->input_count; i++) {
    ends = ends || ends_product(node->inputs[i], steps - 1);
  }
  return ends;
}

// Operands vote for the order that they are stored in. A product counts most, so that a residual stream takes the
// order of what is added to it; then a permutation that would break up rows; then an operand in the node's own order.
static bool choose_layout(const bn_node *node, layout *chosen) {
  int most = -1;
  bool permutes = false;
  for (int i = 0; i < node->input_count; i++) {
    const bn_node *input = node->inputs[i];
    layout candidate;
    const bool shuffled = find_layout(input, &candidate);
    if (input->constant || (input->kind == BN_VIEW && !shuffled)) continue;
    const int votes = 4 * ends_product(input, EPILOGUE_STEPS) + (!shuffled ? 1 : candidate.moves_last ? 2 : 0);
    if (votes <= most) continue;
    most = votes;
    permutes = shuffled;
    if (shuffled) *chosen = candidate;
  }
  return permutes;
}

// A chain of reshapes and views that only reorders its base is one permutation of a reshape, which can sink.
static bn_node *as_permutation(bn_node *node) {
  bn_node *base;
  bn_affine at;
  if (!bn_is_relayout(node->inputs[0]) || node->constant || !bn_locate(node, &base, &at)) return NULL;
  bn_dim covered = bn_int(node->graph, 1), dims[BN_MAX_RANK];
  int order[BN_MAX_RANK];
  uint32_t placed = 0;
  for (int place = node->rank - 1; place >= 0; place--) {
    int next = -1, single = -1;
    for (int axis = 0; axis < node->rank; axis++) {
      if (placed >> axis & 1) continue;
      if (bn_dim_is(node->dims[axis], 1)) single = axis;
      if (at.strides[axis] == covered) next = axis;
    }
    if (next < 0) next = single;
    if (next < 0) return NULL;
    placed |= 1U << next;
    order[next] = place;
    dims[place] = node->dims[next];
    covered = bn_dim_mul(covered, dims[place]);
  }
  return covered == base->count ? bn_permute(bn_reshape(base, node->rank, dims), order) : NULL;
}

static bn_node *sink_through_many(bn_node *node, const layout *to) {
  bn_node **inputs = BN_NEW(node->graph->arena, bn_node *, node->input_count);
  for (int i = 0; i < node->input_count; i++) inputs[i] = bn_permute(node->inputs[i], to->order);
  if (node->kind == BN_CONCAT) return bn_concat(node->input_count, inputs, to->inverse[node->with.axis]);
  return bn_apply_like(node, inputs);
}

static bn_node *sink_through_pad(bn_node *node, const layout *to) {
  bn_node *x = node->inputs[0];
  bn_dim before[BN_MAX_RANK], after[BN_MAX_RANK];
  for (int axis = 0; axis < node->rank; axis++) {
    before[to->inverse[axis]] = node->with.starts[axis];
    after[to->inverse[axis]] = bn_dim_sub(node->dims[axis], bn_dim_add(node->with.starts[axis], x->dims[axis]));
  }
  return bn_pad(bn_permute(x, to->order), before, after, node->inputs[1]);
}

static bn_node *sink_through_reduce(bn_node *node, const layout *to) {
  uint32_t axes = 0;
  for (int i = 0; i < node->with.axis_count; i++) axes |= 1U << to->inverse[node->with.axis + i];
  return bn_reduce(node->with.function, bn_permute(node->inputs[0], to->order), axes);
}

// Only a gather that keeps each axis in its place, as resizing and reflecting do.
static bn_node *sink_through_gather(bn_node *node, const layout *to) {
  if (node->rank != to->rank) return NULL;
  bn_node *by_axis[BN_MAX_RANK] = {0}, *indices[BN_MAX_RANK];
  for (int axis = 0, next = 1; axis < node->rank; axis++) {
    if (node->with.sources[axis] < 0) by_axis[axis] = node->inputs[next++];
    if (node->with.sources[axis] >= 0 && node->with.sources[axis] != axis) return NULL;
  }
  bn_dim dims[BN_MAX_RANK];
  int sources[BN_MAX_RANK];
  for (int place = 0, next = 0; place < node->rank; place++) {
    bn_node *index = by_axis[to->order[place]];
    dims[place] = node->dims[to->order[place]];
    sources[place] = index ? -1 : place;
    if (index) indices[next++] = bn_permute(index, to->order);
  }
  return bn_gather(bn_permute(node->inputs[0], to->order), node->rank, dims, sources, indices);
}

// Reordering the rows of a dot's operand reorders those of its result, which an epilogue does for nothing.
static bn_node *permute_rows_afterwards(bn_node *dot) {
  bn_node *a = dot->inputs[0];
  if (dot->rank != 2 || !dot->count->max || a->kind != BN_RESHAPE || !bn_is_permutation(a->inputs[0])) return NULL;
  const bn_node *view = a->inputs[0];
  bn_node *source = view->inputs[0];
  int row_axes = view->rank, source_row_axes = source->rank;
  for (bn_dim k = bn_int(dot->graph, 1); k != a->dims[1]; k = bn_dim_mul(k, view->dims[row_axes])) {
    if (--row_axes < 0) return NULL;
    if (bn_dim_is(view->dims[row_axes], 1)) continue;
    while (bn_dim_is(source->dims[source_row_axes - 1], 1)) source_row_axes--;
    if (view->with.axes[row_axes].from != --source_row_axes) return NULL;
  }
  if (row_axes == view->rank) return NULL;
  bn_dim dims[BN_MAX_RANK];
  bn_view_axis axes[BN_MAX_RANK];
  for (int axis = 0; axis < source_row_axes; axis++) dims[axis] = source->dims[axis];
  for (int axis = 0; axis < row_axes; axis++) axes[axis] = view->with.axes[axis];
  dims[source_row_axes] = dot->dims[1];
  axes[row_axes] = (bn_view_axis){dot->dims[1], source_row_axes, 1};
  bn_node *product = bn_reshape(bn_dot(bn_shaped_like(source, a), dot->inputs[1]), source_row_axes + 1, dims);
  return bn_shaped_like(bn_view(product, row_axes + 1, axes, NULL), dot);
}

// Element-wise code on a product whose permuted rows have been flattened moves to before the flattening.
static bn_node *sink_through_flattening(bn_node *node) {
  for (int i = 0; i < node->input_count; i++) {
    const bn_node *input = node->inputs[i];
    layout to;
    if (input->kind != BN_RESHAPE || !find_layout(input->inputs[0], &to) || !ends_product(input, EPILOGUE_STEPS))
      continue;
    bn_node *inputs[3];
    for (int j = 0; j < node->input_count; j++)
      inputs[j] = bn_permute(bn_shaped_like(node->inputs[j], input->inputs[0]), to.order);
    return bn_shaped_like(bn_permute(bn_apply_like(node, inputs), to.inverse), node);
  }
  return NULL;
}

static bn_node *rule(bn_node *node, const bn_node *old, void *user) {
  (void)old, (void)user;
  if (bn_is_relayout(node)) return as_permutation(node);
  if (node->kind == BN_DOT) return permute_rows_afterwards(node);
  bn_node *sunk = bn_is_elementwise(node) ? sink_through_flattening(node) : NULL;
  if (sunk) return sunk;
  layout to;
  if (bn_is_elementwise(node) || node->kind == BN_CONCAT) {
    if (choose_layout(node, &to)) sunk = sink_through_many(node, &to);
  } else if (node->input_count && find_layout(node->inputs[0], &to)) {
    if (node->kind == BN_PAD) sunk = sink_through_pad(node, &to);
    if (node->kind == BN_REDUCE) sunk = sink_through_reduce(node, &to);
    if (node->kind == BN_GATHER) sunk = sink_through_gather(node, &to);
  }
  return sunk ? bn_permute(sunk, to.inverse) : NULL;
}

void bn_sink_permutations(bn_graph *graph, const bn_pass_settings *settings) {
  (void)settings;
  bn_rewrite(graph, rule, NULL);
}
