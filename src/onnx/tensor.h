// Reads a TensorProto, from the model's own bytes or from a file beside it.
#pragma once

#include "base/table.h"
#include "onnx/wire.h"
#include "ops/formats.h"

typedef struct {
  bn_arena *arena;     // owns the tensors' data
  const char *folder;  // NULL refuses external data
  const char *model;   // the model's path, if it came from a file
  bn_table files;      // the mapped ones, by real path
} bn_tensor_source;

// A tensor of one of the small types of ops/formats.h is read as a list of bytes.
typedef struct {
  burnish_tensor tensor;
  const bn_format_info *format;
  int rank;
  int64_t shape[BN_MAX_RANK];
} bn_onnx_tensor;

// Gives uint8 for a small type, which goes to `format`.
burnish_dtype bn_read_type(bn_arena *scratch, int64_t number, const bn_format_info **format);
bn_onnx_tensor bn_read_tensor(bn_tensor_source *source, bn_arena *scratch, bn_bytes message);
