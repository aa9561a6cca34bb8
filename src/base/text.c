#include "base/text.h"

#include <inttypes.h>
#include <stdarg.h>
#include <stdio.h>
#include <string.h>

static int print_at_end(bn_text *text, const char *format, va_list arguments) {
  return vsnprintf(text->chars ? text->chars + text->length : NULL, text->capacity - text->length, format, arguments);
}

static void append_list(bn_text *text, const char *format, va_list arguments) {
  va_list again;
  va_copy(again, arguments);
  const int added = print_at_end(text, format, again);
  va_end(again);
  if (added < 0) bn_fail(BURNISH_UNSUPPORTED, "a text is too long");
  if (text->length + added >= text->capacity) {
    const size_t capacity = BN_MAX(2 * text->capacity, text->length + added + 1);
    char *chars = bn_allocate(text->arena, capacity, 1);
    if (text->chars) memcpy(chars, text->chars, text->length);
    text->chars = chars;
    text->capacity = capacity;
    print_at_end(text, format, arguments);
  }
  text->length += added;
}

void bn_append(bn_text *text, const char *format, ...) {
  va_list arguments;
  va_start(arguments, format);
  append_list(text, format, arguments);
  va_end(arguments);
}

char *bn_format(bn_arena *arena, const char *format, ...) {
  bn_text text = {.arena = arena};
  va_list arguments;
  va_start(arguments, format);
  append_list(&text, format, arguments);
  va_end(arguments);
  return text.chars;
}

char *bn_format_shape(bn_arena *arena, int rank, const int64_t *shape) {
  bn_text text = {.arena = arena};
  bn_append(&text, "[");
  for (int axis = 0; axis < rank; axis++) {
    if (axis) bn_append(&text, ", ");
    if (shape[axis] < 0) {
      bn_append(&text, "?");
    } else {
      bn_append(&text, "%" PRId64, shape[axis]);
    }
  }
  bn_append(&text, "]");
  return text.chars;
}
