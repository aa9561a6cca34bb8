// Results that are slow to make and can be made again: tuning choices and machine code. Entries live in memory, in
// the cache folder, and, if kept, in the saved engine. A damaged entry or an unwritable folder is only a miss.
// A cache is used by one thread at a time.
#pragma once

#include "base/files.h"
#include "base/table.h"

typedef struct {
  uint64_t low, high;
} bn_key;

typedef struct bn_cache bn_cache;

// `text` must hold everything that the entry depends on.
bn_key bn_key_of(const char *text, size_t size);

// With a NULL folder, nothing goes to disk.
bn_cache *bn_cache_create(bn_arena *arena, const char *folder);
// Gives NULL data on a miss. The bytes last until bn_cache_trim.
bn_bytes bn_cache_find(bn_cache *cache, bn_key key);
// Copies the bytes.
void bn_cache_store(bn_cache *cache, bn_key key, bn_bytes bytes);
// Marks an entry that was found or stored as part of the engine.
void bn_cache_keep(bn_cache *cache, bn_key key);
// Drops the entries that are not kept from memory, and holds the folder to its size.
void bn_cache_trim(bn_cache *cache);

// The kept entries as one block, in the order of their keys, and the way back.
bn_bytes bn_cache_export(const bn_cache *cache, bn_arena *arena);
void bn_cache_import(bn_cache *cache, bn_bytes block);
