// Shape arithmetic: the elements of small integer tensors are followed as dims while the graph is built.
#pragma once

#include "ir/graph.h"

// The elements of a new node, from those of its inputs, or NULL.
const bn_dim *bn_derive_values(const bn_node *node);
// A literal or a dim with the node's elements, where there is one; otherwise the node.
bn_node *bn_simplest_form(bn_node *node);
