// ONNX's types of 8 bits and fewer that Burnish has no element type for. Inside a graph their values are held exactly
// in a wider type. In weights, inputs and outputs they are uint8 codes.
#pragma once

#include "ir/graph.h"

typedef enum {
  BN_INTEGERS,
  BN_ALL_FINITE,
  BN_TOP_IS_NAN,      // the code with all bits but the sign set
  BN_MINUS_ZERO_NAN,  // there is no negative zero, and its code means NaN
  BN_IEEE,            // the top exponent means infinity or NaN
  BN_POWERS_OF_TWO,   // no sign, no fraction and no zero; 255 means NaN
} bn_coding;

typedef struct {
  int number;  // in TensorProto.DataType
  const char *name;
  bn_dtype holder;
  bn_coding coding;
  int bits, fraction_bits, bias;
  double greatest;
} bn_format_info;

// For an integer format.
static inline double bn_least_of(const bn_format_info *format) { return format->greatest + 1 - (1 << format->bits); }
// NULL for any other type.
const bn_format_info *bn_find_format(int64_t number);
// For messages about a type that is not supported, as in "the type string".
const char *bn_onnx_type_name(bn_arena *arena, int64_t number);

typedef enum { BN_ROUND_UP_MODE, BN_ROUND_DOWN_MODE, BN_ROUND_NEAREST_MODE } bn_rounding;

// Converts as ONNX's Cast does. `rounding` applies only to powers of two.
bn_node *bn_round_to_format(const bn_format_info *format, bn_node *x, bool saturate, bn_rounding rounding);
bn_node *bn_encode(const bn_format_info *format, bn_node *values);
bn_node *bn_decode(const bn_format_info *format, bn_node *codes);
// Makes each byte of the last axis into its fields of that many bits, lowest first.
bn_node *bn_unpack(bn_node *bytes, int bits);
