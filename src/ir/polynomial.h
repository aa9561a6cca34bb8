// The canonical form behind a dim, for the files that implement dim.h.
#pragma once

#include "ir/dim.h"

enum { BN_MAX_DEGREE = 24, BN_MAX_TERMS = 128 };

typedef enum { BN_SYMBOL_ATOM, BN_DIV_ATOM, BN_MIN_ATOM, BN_MAX_ATOM } bn_atom_kind;

// What a polynomial cannot see into.
typedef struct {
  bn_atom_kind kind;
  int id;  // orders the atoms
  int symbol;
  const char *name;
  bn_dim a, b;
  int64_t min, typical, max;
  int segment;
  uint64_t hash;
} bn_atom;

// A product of atoms, sorted by id; the empty one is 1.
typedef struct bn_monomial {
  int degree;
  const bn_atom *const *atoms;
} bn_monomial;

// A dim's terms are sorted with the highest degree first, so that a constant term is last. No coefficient is 0.
typedef struct bn_term {
  int64_t coefficient;
  const bn_monomial *monomial;
} bn_term;

// Sorts and sums `terms` in place.
bn_dim bn_polynomial(bn_dims *dims, bn_term *terms, int count);
bn_dim bn_term_dim(bn_dims *dims, bn_term term);
// Interns an atom whose kind, operands and bounds are set.
bn_dim bn_atom_dim(bn_dims *dims, bn_atom atom);
// `dividend` without the atoms of `divisor`, or NULL if it lacks one.
const bn_monomial *bn_monomial_div(bn_dims *dims, const bn_monomial *dividend, const bn_monomial *divisor);
// The term's atom if it has exactly one, else NULL.
static inline const bn_atom *bn_lone_atom(const bn_term *term) {
  return term->monomial->degree == 1 ? term->monomial->atoms[0] : NULL;
}

int64_t bn_floor_div(int64_t a, int64_t b);
int64_t bn_gcd(int64_t a, int64_t b);
int64_t bn_apply_atom(bn_atom_kind kind, int64_t a, int64_t b);
