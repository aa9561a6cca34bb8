// json-c with this library's way of failing. A value belongs to its parent from the moment it is added.
#pragma once

#include <json-c/json.h>

#include "base/arena.h"

// Takes a new value, which lives until the arena is freed.
json_object *bn_json_root(bn_arena *arena, json_object *value);
// Adds a new value to an object, or with a NULL key to an array, and returns it.
json_object *bn_json_add(json_object *parent, const char *key, json_object *value);
void bn_json_add_integer(json_object *parent, const char *key, int64_t value);
// NULL becomes null.
void bn_json_add_text(json_object *parent, const char *key, const char *text);
void bn_json_add_texts(json_object *parent, const char *key, int count, const char *const *texts);
// The text lasts as long as the value.
const char *bn_json_text(json_object *value);
