// Products that other operators are built on.
#pragma once

#include "ops/operator.h"

// NumPy's matmul, where either side may be a vector.
bn_node *bn_matmul(bn_node *a, bn_node *b);
// The same, exactly, for int32 elements from -255 to 255.
bn_node *bn_byte_matmul(bn_node *a, bn_node *b);
