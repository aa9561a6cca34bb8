// Einsum, as matrix products from left to right.
#include <string.h>

#include "ops/operator.h"

// A label is a letter's code or, below 'A', an axis of the ellipsis counted from its end.
enum { LABEL_COUNT = 128 };

// The labels of some axes, as a string.
typedef struct {
  char at[2 * BN_MAX_RANK + 1];
} labels;

typedef struct {
  bn_node *x;
  labels axes;
} term;

typedef struct {
  bn_dim sizes[LABEL_COUNT];
  int last_use[LABEL_COUNT];  // the last term that has the label; the output follows them all
  int uses[LABEL_COUNT];
} equation;

static bool has(const labels *list, char label) { return strchr(list->at, label); }
static int count_of(const labels *list) { return (int)strlen(list->at); }
static int place_of(const labels *list, char label) { return (int)(strchr(list->at, label) - list->at); }

static void append(labels *list, char label) {
  if (count_of(list) == 2 * BN_MAX_RANK) bn_fail(BURNISH_UNSUPPORTED, "a term of the equation has too many axes");
  list->at[count_of(list)] = label;
}

static labels joined(labels a, labels b) {
  for (const char *label = b.at; *label; label++) append(&a, *label);
  return a;
}

// Reads up to the next comma or arrow. An ellipsis stands for `ellipsis` axes.
static labels read_labels(const char **text, int ellipsis) {
  labels list = {0};
  for (; **text && **text != ',' && **text != '-'; ++*text) {
    char c = **text;
    if (!strncmp(*text, "...", 3)) {
      for (int i = ellipsis; i > 0; i--) append(&list, (char)i);
      *text += 2;
    } else if (c != ' ') {
      BN_REQUIRE((c >= 'a' && c <= 'z') || (c >= 'A' && c <= 'Z'), "the equation is malformed at '%s'", *text);
      append(&list, c);
    }
  }
  return list;
}

// Takes the diagonal of repeated labels, and drops the axes of size 1, which broadcast.
static term read_term(equation *e, const char **text, bn_node *x, int index) {
  const char *start = *text;
  labels letters = read_labels(&start, 0), given = read_labels(text, x->rank - count_of(&letters));
  BN_REQUIRE(count_of(&given) == x->rank, "term %d of the equation does not fit %s", index + 1, bn_describe(x));
  term t = {0};
  bn_shape shape = {0};
  int sources[BN_MAX_RANK], kept = 0;
  uint32_t single = 0;
  for (int i = 0; i < x->rank; i++) {
    int label = (unsigned char)given.at[i];
    e->uses[label]++;
    e->sizes[label] = e->sizes[label] ? bn_broadcast_dim(e->sizes[label], x->dims[i]) : x->dims[i];
    BN_REQUIRE(e->sizes[label], "axis %d of %s differs in size from another with its label", i, bn_describe(x));
    single |= (uint32_t)bn_dim_is(x->dims[i], 1) << i;
    if (single >> i & 1) continue;
    e->last_use[label] = index;
    if (!has(&t.axes, given.at[i])) {
      append(&t.axes, given.at[i]);
      bn_push_dim(&shape, x->dims[i]);
    }
    sources[kept++] = place_of(&t.axes, given.at[i]);
  }
  t.x = bn_gather(bn_drop_axes(x, single), shape.rank, shape.dims, sources, NULL);
  return t;
}

static labels read_output(const equation *e, const char *text) {
  int ellipsis = 0;
  while (ellipsis < BN_MAX_RANK && e->uses[ellipsis + 1]) ellipsis++;
  bool given = !strncmp(text, "->", 2);
  const char *rest = given ? text + 2 : "...";
  labels list = read_labels(&rest, ellipsis);
  BN_REQUIRE(!*rest && (given || !*text), "the equation is malformed, or has more terms than there are inputs");
  for (int label = 'A'; label <= 'z' && !given; label++)
    if (e->uses[label] == 1) append(&list, (char)label);
  for (int i = 0; list.at[i]; i++)
    BN_REQUIRE(e->uses[(int)list.at[i]] && place_of(&list, list.at[i]) == i,
               "the output repeats a label, or has one that no input has");
  return list;
}

static bn_shape sizes_of(const equation *e, labels list) {
  bn_shape shape = {0};
  for (const char *label = list.at; *label; label++) bn_push_dim(&shape, e->sizes[(int)*label]);
  return shape;
}

// Views a term with those axes, repeating along the ones that it lacks.
static bn_node *arrange(const equation *e, term t, labels order) {
  bn_shape shape = sizes_of(e, order);
  bn_view_axis axes[BN_MAX_RANK];
  for (int i = 0; i < shape.rank; i++) {
    int from = has(&t.axes, order.at[i]) ? place_of(&t.axes, order.at[i]) : -1;
    axes[i] = (bn_view_axis){from < 0 ? bn_int(t.x->graph, 1) : t.x->dims[from], from, 1};
  }
  return bn_broadcast(bn_view(t.x, shape.rank, axes, NULL), shape.rank, shape.dims);
}

// Sums over the labels that neither `other` nor any term after `index` has.
static term sum_out(const equation *e, term t, const labels *other, int index) {
  term rest = {0};
  uint32_t axes = 0;
  for (int i = 0; t.axes.at[i]; i++) {
    if (e->last_use[(int)t.axes.at[i]] > index || has(other, t.axes.at[i]))
      append(&rest.axes, t.axes.at[i]);
    else
      axes |= 1U << i;
  }
  rest.x = axes ? bn_cast(bn_sum_away(bn_widen(t.x), axes), t.x->type) : t.x;
  return rest;
}

static bn_node *as_matrices(const equation *e, term t, labels batch, labels rows, labels columns) {
  bn_node *x = arrange(e, t, joined(joined(batch, rows), columns));
  int first = count_of(&batch), second = first + count_of(&rows);
  return bn_merge_axes(bn_merge_axes(x, second, x->rank), first, second);
}

static term contract(const equation *e, term a, term b, int index) {
  a = sum_out(e, a, &b.axes, index);
  b = sum_out(e, b, &a.axes, index);
  labels batch = {0}, rows = {0}, inner = {0}, columns = {0};
  for (const char *label = a.axes.at; *label; label++)
    append(!has(&b.axes, *label) ? &rows : e->last_use[(int)*label] > index ? &batch : &inner, *label);
  for (const char *label = b.axes.at; *label; label++)
    if (!has(&a.axes, *label)) append(&columns, *label);
  labels axes = joined(joined(batch, rows), columns);
  if (!*inner.at) return (term){bn_mul(arrange(e, a, axes), arrange(e, b, axes)), axes};
  bn_shape shape = sizes_of(e, axes);
  return (term){
      bn_reshape_to(bn_dot(as_matrices(e, a, batch, rows, inner), as_matrices(e, b, batch, inner, columns)), &shape),
      axes};
}

static void einsum(bn_call *call) {
  const char *text = bn_text_attribute(call, "equation", "");
  int count = call->op->input_count;
  equation e = {0};
  term *terms = BN_NEW(call->graph->arena, term, count);
  for (int i = 0; i < count; i++) {
    if (i) BN_REQUIRE(*text++ == ',', "the equation has fewer terms than there are inputs");
    terms[i] = read_term(&e, &text, call->in[i], i);
  }
  labels output = read_output(&e, text);
  for (const char *label = output.at; *label; label++) e.last_use[(int)*label] = count;
  term result = terms[0];
  for (int i = 1; i < count; i++) result = contract(&e, result, terms[i], i);
  call->out[0] = arrange(&e, sum_out(&e, result, &output, count), output);
}

const bn_operator bn_einsum_operators[] = {
    {"Einsum", 12, "Inputs*:number", 1, "equation!", einsum},
    {0},
};
