// Changes of element type.
#include "ops/operator.h"

static void convert(bn_call *call, bn_dtype type) {
  bn_rounding rounding = bn_choice_attribute(call, "round_mode", "up down nearest");
  bool saturate = bn_flag_attribute(call, "saturate", true);
  call->out[0] =
      call->format ? bn_round_to_format(call->format, call->in[0], saturate, rounding) : bn_cast(call->in[0], type);
}

static void cast(bn_call *call) { convert(call, bn_format_attribute(call, "to", BURNISH_NO_TYPE)); }

static void cast_like(bn_call *call) {
  call->format = call->values[1].format;
  convert(call, call->in[1]->type);
}

// With a shape, the codes are packed as in an ONNX weight. Without one, each has a byte.
static void decode(bn_call *call) {
  bn_node *codes = call->in[0];
  bn_format_attribute(call, "type", BURNISH_NO_TYPE);
  BN_REQUIRE(call->format && codes->type == BURNISH_UINT8, "it takes the uint8 codes of a type of 8 bits or fewer");
  bn_sizes shape = bn_size_list(call, 1, "shape", 0);
  if (shape.at) {
    codes = bn_unpack(bn_merge_axes(codes, 0, codes->rank), call->format->bits);
    codes = bn_reshape(bn_piece(codes, 0, 0, bn_dim_product(&call->graph->dims, shape.at, shape.count)), shape.count,
                       shape.at);
  }
  call->out[0] = bn_decode(call->format, codes);
}

const bn_operator bn_cast_operators[] = {
    {"Cast", 6, "input:any", 1, "to! saturate round_mode", cast},
    {"CastLike", 15, "input:any target_type:any", 1, "saturate round_mode", cast_like},
    {"burnish::Decode", 1, "codes:integer", 1, "type! shape", decode},
    {0},
};
