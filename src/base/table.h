// Hashes, and a map from byte strings to pointers.
#pragma once

#include <stdint.h>

#include "base/arena.h"

uint64_t bn_hash(uint64_t seed, const void *data, size_t size);
uint64_t bn_hash_int(uint64_t seed, int64_t value);

// Start one as {.arena = arena}.
typedef struct {
  bn_arena *arena;
  struct bn_table_entry *entries;
  size_t count, capacity;
} bn_table;

// The value under a key, or NULL.
void *bn_find(const bn_table *table, const void *key, size_t size);
// Copies the key, and replaces any value under it.
void bn_insert(bn_table *table, const void *key, size_t size, const void *value);
void *bn_find_name(const bn_table *table, const char *name);
void bn_insert_name(bn_table *table, const char *name, const void *value);
