// NumPy's .npy format. NumPy has no bfloat16, and saves that of ml_dtypes as two raw bytes, "V2".
#pragma once

#include "base/files.h"

// Takes any version, element order and byte order. The result may point into `file`. `path` is for messages.
burnish_tensor bn_parse_npy(bn_arena *arena, bn_bytes file, const char *path);
// What comes before the elements.
bn_bytes bn_npy_header(bn_arena *arena, const burnish_tensor *tensor);
