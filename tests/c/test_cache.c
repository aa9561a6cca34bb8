// The cache folder: what survives a process, what damage does, and its size.
#include <stdlib.h>
#include <unistd.h>
#include <utime.h>

#include "backend/cache.h"
#include "base/text.h"
#include "support.h"

static void empty_folder(bn_arena *arena, void *path) {
  bn_prune_folder(arena, path, -1);
  rmdir(path);
}

static void remove_folder(void *path) { burnish_status_free(bn_try_with_arena(empty_folder, path)); }

static char *temporary_folder(bn_arena *arena) {
  char *path = mkdtemp(bn_format(arena, "cache-XXXXXX"));
  assert_non_null(path);
  bn_defer(arena, remove_folder, path);
  return path;
}

ARENA_TEST(an_entry_outlives_its_cache_and_a_damaged_one_is_a_miss) {
  const char *folder = temporary_folder(arena);
  const bn_key key = {1, 2};
  bn_defer(arena, remove_folder, bn_format(arena, "%s/tactics", folder));
  bn_cache_store(bn_cache_create(arena, folder), key, (bn_bytes){"code", 5});
  assert_string_equal(bn_cache_find(bn_cache_create(arena, folder), key).data, "code");
  assert_null(bn_cache_find(bn_cache_create(arena, folder), (bn_key){2, 1}).data);

  const char *path = bn_format(arena, "%s/tactics/%016d%016d", folder, 2, 1);
  const bn_bytes whole = bn_read_file(arena, path);
  for (size_t at = 0; at < whole.size; at++) {
    char *altered = bn_duplicate(arena, whole.data, whole.size);
    altered[at] ^= 1;
    const bn_bytes damaged[] = {{altered, whole.size}, {whole.data, at}};
    for (int i = 0; i < BN_COUNT(damaged); i++) {
      bn_write_file(path, &damaged[i], 1, false);
      assert_null(bn_cache_find(bn_cache_create(arena, folder), key).data);
    }
  }
}

ARENA_TEST(an_unwritable_folder_leaves_the_memory_to_serve) {
  bn_cache *cache = bn_cache_create(arena, "/dev/null/cache");
  bn_cache_store(cache, (bn_key){1}, (bn_bytes){"kept", 5});
  bn_cache_store(cache, (bn_key){2}, (bn_bytes){"passing", 8});
  bn_cache_keep(cache, (bn_key){1});
  bn_cache_trim(cache);
  assert_string_equal(bn_cache_find(cache, (bn_key){1}).data, "kept");
  assert_null(bn_cache_find(cache, (bn_key){2}).data);
}

ARENA_TEST(pruning_keeps_what_was_used_last) {
  enum { FILES = 5, SIZE = 1 << 16 };
  const char *folder = temporary_folder(arena), *paths[FILES];
  uint64_t seed = 3;
  char *noise = bn_allocate(arena, SIZE, 1);  // which no file system compresses
  for (int i = 0; i < SIZE; i++) noise[i] = (char)draw(&seed, 0, 255);
  for (int i = 0; i < FILES; i++) {
    bn_write_file(paths[i] = bn_format(arena, "%s/%d", folder, i), &(bn_bytes){noise, SIZE}, 1, true);
    assert_int_equal(utime(paths[i], &(struct utimbuf){i ? i : FILES, i}), 0);
  }
  bn_prune_folder(arena, folder, SIZE * 5 / 2);
  for (int i = 0; i < FILES; i++) assert_int_equal(access(paths[i], F_OK) == 0, i == 0 || i == FILES - 1);
}

int main(void) {
  const struct CMUnitTest tests[] = {
      cmocka_unit_test(an_entry_outlives_its_cache_and_a_damaged_one_is_a_miss),
      cmocka_unit_test(an_unwritable_folder_leaves_the_memory_to_serve),
      cmocka_unit_test(pruning_keeps_what_was_used_last),
  };
  return cmocka_run_group_tests(tests, NULL, NULL);
}
