// Reads a TensorProto, from the model's own bytes or from a file beside it.
#pragma once

#include "base/table.h"
#include "onnx/wire.h"

typedef struct {
  bn_arena *arena;     // owns the tensors' data
  const char *folder;  // NULL refuses external data
  const char *model;   // the model's path, if it came from a file
  bn_table files;      // the mapped ones, by real path
} bn_tensor_source;

burnish_dtype bn_read_type(bn_arena *scratch, int64_t number);
burnish_tensor bn_read_tensor(bn_tensor_source *source, bn_arena *scratch, bn_bytes message);
