#include "base/table.h"

#include <string.h>
#include <xxhash.h>

struct bn_table_entry {
  uint64_t hash;
  const void *key;  // NULL in a free place
  size_t size;
  const void *value;
};

uint64_t bn_hash(uint64_t seed, const void *data, size_t size) { return XXH3_64bits_withSeed(data, size, seed); }

uint64_t bn_hash_int(uint64_t seed, int64_t value) {
  const uint64_t both[] = {seed, (uint64_t)value};
  return XXH3_64bits(both, sizeof both);
}

static struct bn_table_entry *place_for(const bn_table *table, uint64_t hash, const void *key, size_t size) {
  for (size_t i = hash;; i++) {
    struct bn_table_entry *entry = &table->entries[i & (table->capacity - 1)];
    if (!entry->key) return entry;
    if (entry->hash == hash && entry->size == size && (!size || !memcmp(entry->key, key, size))) return entry;
  }
}

static void grow(bn_table *table) {
  bn_table grown = {table->arena, NULL, table->count, BN_MAX(2 * table->capacity, 8)};
  grown.entries = BN_NEW(table->arena, struct bn_table_entry, grown.capacity);
  for (size_t i = 0; i < table->capacity; i++) {
    const struct bn_table_entry *entry = &table->entries[i];
    if (entry->key) *place_for(&grown, entry->hash, entry->key, entry->size) = *entry;
  }
  *table = grown;
}

void *bn_find(const bn_table *table, const void *key, size_t size) {
  return table->count ? (void *)place_for(table, bn_hash(0, key, size), key, size)->value : NULL;
}

void bn_insert(bn_table *table, const void *key, size_t size, const void *value) {
  if (2 * table->count >= table->capacity) grow(table);
  const uint64_t hash = bn_hash(0, key, size);
  struct bn_table_entry *entry = place_for(table, hash, key, size);
  if (!entry->key) {
    const void *copy = bn_duplicate(table->arena, key, size);
    *entry = (struct bn_table_entry){hash, copy, size, NULL};
    table->count++;
  }
  entry->value = value;
}

void *bn_find_name(const bn_table *table, const char *name) { return bn_find(table, name, strlen(name)); }

void bn_insert_name(bn_table *table, const char *name, const void *value) {
  bn_insert(table, name, strlen(name), value);
}
