#include "backend/cache.h"

#include <inttypes.h>
#include <stdlib.h>
#include <string.h>
#include <xxhash.h>

#include "base/text.h"

enum { MAX_FOLDER_SIZE = 1 << 30 };

typedef struct {
  bn_key key;
  bn_bytes bytes;
} entry;

// Comes before an entry's bytes, in its file and in an exported block.
typedef struct {
  bn_key key;
  uint64_t size, checksum;
} entry_header;

struct bn_cache {
  bn_arena *arena, *passing;  // `passing` holds what is not kept
  const char *folder;
  bool has_written;
  bn_table kept, others;
  BN_LIST(entry) kept_entries;
};

bn_key bn_key_of(const char *text, size_t size) {
  const XXH128_hash_t hash = XXH3_128bits(text, size);
  return (bn_key){hash.low64, hash.high64};
}

bn_cache *bn_cache_create(bn_arena *arena, const char *folder) {
  bn_cache *cache = BN_NEW(arena, bn_cache, 1);
  *cache = (bn_cache){arena, .folder = folder, .kept.arena = arena};
  return cache;
}

static void prune_folder(bn_arena *arena, void *cache) {
  bn_prune_folder(arena, bn_format(arena, "%s/tactics", ((bn_cache *)cache)->folder), MAX_FOLDER_SIZE);
}

void bn_cache_trim(bn_cache *cache) {
  if (cache->has_written) burnish_status_free(bn_try_with_arena(prune_folder, cache));
  cache->has_written = false;
  bn_arena_free(cache->passing);
  cache->passing = NULL;
  cache->others = (bn_table){0};
}

static bn_bytes remember(bn_table *table, bn_key key, bn_bytes bytes) {
  bn_bytes *copy = BN_NEW(table->arena, bn_bytes, 1);
  *copy = (bn_bytes){bn_duplicate(table->arena, bytes.data, bytes.size), bytes.size};
  bn_insert(table, &key, sizeof key, copy);
  return *copy;
}

static bn_bytes remember_in_passing(bn_cache *cache, bn_key key, bn_bytes bytes) {
  if (!cache->passing) cache->passing = cache->others.arena = bn_arena_create(cache->arena);
  return remember(&cache->others, key, bytes);
}

static entry_header header_of(entry e) {
  return (entry_header){e.key, e.bytes.size, bn_hash(0, e.bytes.data, e.bytes.size)};
}

// Takes an entry off the front of `block`. False if there is no whole one.
static bool take_entry(bn_bytes *block, entry *taken) {
  entry_header header;
  if (block->size < sizeof header) return false;
  memcpy(&header, block->data, sizeof header);
  if (header.size > block->size - sizeof header) return false;
  *taken = (entry){header.key, {(const char *)block->data + sizeof header, header.size}};
  *block = (bn_bytes){(const char *)taken->bytes.data + header.size, block->size - sizeof header - header.size};
  return header_of(*taken).checksum == header.checksum;
}

typedef struct {
  bn_cache *cache;
  entry entry;
} transfer;

static const char *path_of(bn_arena *arena, const transfer *t) {
  return bn_format(arena, "%s/tactics/%016" PRIx64 "%016" PRIx64, t->cache->folder, t->entry.key.high,
                   t->entry.key.low);
}

static void read_entry(bn_arena *arena, void *argument) {
  transfer *t = argument;
  bn_bytes file = bn_read_file(arena, path_of(arena, t));
  entry found;
  if (take_entry(&file, &found) && !memcmp(&found.key, &t->entry.key, sizeof found.key)) {
    t->entry.bytes = remember_in_passing(t->cache, found.key, found.bytes);
  }
}

static void write_entry(bn_arena *arena, void *argument) {
  const transfer *t = argument;
  const entry_header header = header_of(t->entry);
  t->cache->has_written = true;
  bn_make_folder(bn_format(arena, "%s/tactics", t->cache->folder));
  bn_write_file(path_of(arena, t), (bn_bytes[]){{&header, sizeof header}, t->entry.bytes}, 2, false);
}

bn_bytes bn_cache_find(bn_cache *cache, bn_key key) {
  const bn_bytes *known = bn_find(&cache->others, &key, sizeof key);
  if (!known) known = bn_find(&cache->kept, &key, sizeof key);
  if (known) return *known;
  transfer t = {cache, {key}};
  if (cache->folder) burnish_status_free(bn_try_with_arena(read_entry, &t));
  return t.entry.bytes;
}

void bn_cache_store(bn_cache *cache, bn_key key, bn_bytes bytes) {
  transfer t = {cache, {key, remember_in_passing(cache, key, bytes)}};
  if (cache->folder) burnish_status_free(bn_try_with_arena(write_entry, &t));
}

static void keep(bn_cache *cache, entry e) {
  if (bn_find(&cache->kept, &e.key, sizeof e.key)) return;
  BN_PUSH(cache->arena, cache->kept_entries, (entry){e.key, remember(&cache->kept, e.key, e.bytes)});
}

void bn_cache_keep(bn_cache *cache, bn_key key) {
  const bn_bytes bytes = bn_cache_find(cache, key);
  if (bytes.data) keep(cache, (entry){key, bytes});
}

static int compare_entries(const void *a, const void *b) { return memcmp(a, b, sizeof(bn_key)); }

bn_bytes bn_cache_export(const bn_cache *cache, bn_arena *arena) {
  const int count = cache->kept_entries.count;
  entry *sorted = bn_duplicate(arena, cache->kept_entries.items, count * sizeof(entry));
  qsort(sorted, count, sizeof(entry), compare_entries);
  size_t size = 0;
  for (int i = 0; i < count; i++) size += sizeof(entry_header) + sorted[i].bytes.size;
  char *block = bn_allocate(arena, size, 1), *end = block;
  for (int i = 0; i < count; i++) {
    const entry_header header = header_of(sorted[i]);
    end = mempcpy(mempcpy(end, &header, sizeof header), sorted[i].bytes.data, sorted[i].bytes.size);
  }
  return (bn_bytes){block, size};
}

void bn_cache_import(bn_cache *cache, bn_bytes block) {
  for (entry e; take_entry(&block, &e);) keep(cache, e);
}
