#pragma once

#include "cuda/kernel.h"

// Defines the sizes, the bias and the result of an attention group, and includes softmax.cuh.
void bn_define_attention(bn_cuda_kernel *kernel, const bn_group *group);
