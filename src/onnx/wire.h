// Steps through the fields of a protobuf message without copying them.
#pragma once

#include <pb_decode.h>

#include "base/files.h"

typedef struct {
  pb_istream_t stream;
  const uint8_t *end;
  uint32_t tag;
  pb_wire_type_t wire;
  uint64_t number;  // the bits of a varint or a fixed-size field
  bn_bytes bytes;   // a length-delimited field
} bn_field;

bn_field bn_fields(bn_bytes message);
// Fails if the message is cut off or malformed.
bool bn_next_field(bn_field *field);
#define BN_EACH_FIELD(field, message) for (bn_field field = bn_fields(message); bn_next_field(&(field));)

// These fail if the field is of another wire type.
int64_t bn_field_integer(const bn_field *field);
bn_bytes bn_field_bytes(const bn_field *field);
const char *bn_field_text(bn_arena *arena, const bn_field *field);

// The last field with that tag. Without one: NULL data, "" or the fallback.
bn_bytes bn_last_bytes(bn_bytes message, uint32_t tag);
const char *bn_last_text(bn_arena *arena, bn_bytes message, uint32_t tag);
int64_t bn_last_integer(bn_bytes message, uint32_t tag, int64_t fallback);
const char **bn_all_texts(bn_arena *arena, bn_bytes message, uint32_t tag, int *count);
// Counts the elements of a repeated number, packed or not. Unless `to` is NULL, stores the low `width` bytes of each.
size_t bn_all_numbers(bn_bytes message, uint32_t tag, pb_wire_type_t wire, void *to, size_t width);
