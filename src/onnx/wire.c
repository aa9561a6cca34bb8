#include "onnx/wire.h"

#include <string.h>

_Static_assert(__BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__, "ONNX's raw data is used in place");

static _Noreturn void damaged(const char *fault) { bn_fail(BURNISH_BAD_MODEL, "the ONNX data is damaged: %s", fault); }

bn_field bn_fields(bn_bytes message) {
  const uint8_t *start = message.size ? message.data : (const uint8_t *)"";
  return (bn_field){pb_istream_from_buffer(start, message.size), start + message.size};
}

static uint64_t read_number(pb_istream_t *stream, pb_wire_type_t wire) {
  uint64_t number = 0;
  bool read = wire == PB_WT_32BIT   ? pb_decode_fixed32(stream, &number)
              : wire == PB_WT_64BIT ? pb_decode_fixed64(stream, &number)
                                    : pb_decode_varint(stream, &number);
  if (!read) damaged("a number is cut off or too long");
  return number;
}

bool bn_next_field(bn_field *field) {
  bool at_end;
  if (!field->stream.bytes_left) return false;
  if (!pb_decode_tag(&field->stream, &field->wire, &field->tag, &at_end) || !field->tag) damaged("a tag is invalid");
  pb_wire_type_t wire = field->wire;
  if (wire != PB_WT_VARINT && wire != PB_WT_32BIT && wire != PB_WT_64BIT && wire != PB_WT_STRING)
    damaged("a field is of no known kind");
  field->number = read_number(&field->stream, wire);
  if (wire != PB_WT_STRING) return true;
  size_t left = field->stream.bytes_left;
  if (field->number > left)
    bn_fail(BURNISH_BAD_MODEL, "the ONNX data is cut off or damaged: a field of %llu bytes has only %zu",
            (unsigned long long)field->number, left);
  field->bytes = (bn_bytes){field->end - left, field->number};
  return pb_read(&field->stream, NULL, field->bytes.size);
}

int64_t bn_field_integer(const bn_field *field) {
  if (field->wire != PB_WT_VARINT) damaged("a field should be an integer");
  return (int64_t)field->number;
}

bn_bytes bn_field_bytes(const bn_field *field) {
  if (field->wire != PB_WT_STRING) damaged("a field should be a message or a string");
  return field->bytes;
}

const char *bn_field_text(bn_arena *arena, const bn_field *field) {
  bn_bytes bytes = bn_field_bytes(field);
  if (memchr(bytes.data, 0, bytes.size)) damaged("a name holds a zero byte");
  return memcpy(bn_allocate(arena, bytes.size + 1, 1), bytes.data, bytes.size);
}

static bn_field last_field(bn_bytes message, uint32_t tag) {
  bn_field last = {0};
  BN_EACH_FIELD(field, message) {
    if (field.tag == tag) last = field;
  }
  return last;
}

bn_bytes bn_last_bytes(bn_bytes message, uint32_t tag) {
  bn_field field = last_field(message, tag);
  return field.tag ? bn_field_bytes(&field) : (bn_bytes){0};
}

const char *bn_last_text(bn_arena *arena, bn_bytes message, uint32_t tag) {
  bn_field field = last_field(message, tag);
  return field.tag ? bn_field_text(arena, &field) : "";
}

int64_t bn_last_integer(bn_bytes message, uint32_t tag, int64_t fallback) {
  bn_field field = last_field(message, tag);
  return field.tag ? bn_field_integer(&field) : fallback;
}

const char **bn_all_texts(bn_arena *arena, bn_bytes message, uint32_t tag, int *count) {
  BN_LIST(const char *) texts = {0};
  BN_EACH_FIELD(field, message) {
    if (field.tag == tag) BN_PUSH(arena, texts, bn_field_text(arena, &field));
  }
  *count = texts.count;
  return texts.items;
}

size_t bn_all_numbers(bn_bytes message, uint32_t tag, pb_wire_type_t wire, void *to, size_t width) {
  size_t count = 0;
  BN_EACH_FIELD(field, message) {
    if (field.tag != tag) continue;
    bool packed = field.wire != wire;
    pb_istream_t items = bn_fields(packed ? bn_field_bytes(&field) : (bn_bytes){0}).stream;
    for (bool single = !packed; single || items.bytes_left; single = false, count++) {
      uint64_t number = single ? field.number : read_number(&items, wire);
      if (to) memcpy((char *)to + count * width, &number, width);
    }
  }
  return count;
}
