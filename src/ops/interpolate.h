// The weights that resizing and sampling share.
#pragma once

#include "ops/compose.h"

// Each one's number is how far it reaches.
typedef enum { BN_NEAREST, BN_LINEAR, BN_CUBIC } bn_filter;

// The weight of an element at that distance, for a linear filter or a cubic one with the coefficient `a`.
bn_node *bn_filter_weight(bn_filter filter, bn_node *distance, double a);
