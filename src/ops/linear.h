// Products that other operators are built on.
#pragma once

#include "ops/operator.h"

// NumPy's matmul, where either side may be a vector.
bn_node *bn_matmul(bn_node *a, bn_node *b);
