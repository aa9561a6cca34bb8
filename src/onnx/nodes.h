// Reads a graph's weights and nodes into the builder, expanding the model's own functions in place.
#pragma once

#include "onnx/tensor.h"
#include "ops/model.h"

// Field numbers, from onnx.proto.
enum { BN_GRAPH_NODE = 1, BN_GRAPH_WEIGHT = 5, BN_GRAPH_INPUT = 11, BN_GRAPH_OUTPUT, BN_GRAPH_SPARSE_WEIGHT = 15 };
enum { BN_VALUE_NAME = 1, BN_VALUE_TYPE };

typedef struct {
  burnish_builder *builder;
  bn_arena *scratch;
  bn_tensor_source tensors;
  bn_table functions;
  bn_table decoded;  // for each input of a small type, the name of its values
  size_t expanded_bytes;
  int scope_count, node_count;
} bn_import;

void bn_import_nodes(bn_import *import, bn_bytes model, bn_bytes graph);
// Makes the uint8 input of that name stand for the values that its codes have.
void bn_decode_input(bn_import *import, const char *name, const bn_format_info *format);
