// `burnish run`
#include <errno.h>
#include <stdio.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#include "base/dtype.h"
#include "base/table.h"
#include "cli/cli.h"
#include "cli/npy.h"

typedef struct {
  const char *name, *path, *staged;
  burnish_tensor tensor;
} result;

// One visible file in the output folder, whatever the name holds.
static char *safe_stem(bn_arena *arena, const char *name) {
  enum { LONGEST = 200 };
  char *stem = bn_format(arena, "%s", *name ? name : "_");
  size_t length = BN_MIN(strlen(stem), LONGEST);
  while (length > 1 && (stem[length] & 0xc0) == 0x80) length--;  // not inside a UTF-8 character
  stem[length] = 0;
  for (char *c = stem; *c; c++) {
    if ((unsigned char)*c < ' ' || strchr("/\\\x7f", *c) || (c == stem && strchr(".-", *c))) *c = '_';
  }
  return stem;
}

// Names that are safe as they are keep their files; the others get a number if they would collide.
static void choose_paths(const bn_request *request, result *results, int count) {
  bn_arena *arena = request->arena;
  bn_table taken = {.arena = arena};
  for (int i = 0; i < count; i++) bn_insert_name(&taken, results[i].name, &results[i]);
  for (int i = 0; i < count; i++) {
    const char *safe = safe_stem(arena, results[i].name), *stem = safe;
    if (strcmp(safe, results[i].name) != 0) {
      for (int number = 2; bn_find_name(&taken, stem); number++) stem = bn_format(arena, "%s_%d", safe, number);
      bn_insert_name(&taken, stem, &results[i]);
    }
    results[i].path = bn_format(arena, "%s/%s.npy", request->output_dir, stem);
    results[i].staged = bn_format(arena, "%s/.burnish-%d-%d.npy", request->output_dir, (int)getpid(), i);
  }
}

static void remove_file(void *path) { unlink(path); }

static void stage(bn_arena *arena, burnish_context *context, result *output) {
  struct stat existing;
  if (!stat(output->path, &existing) && S_ISDIR(existing.st_mode)) {
    bn_fail(BURNISH_FILE_ERROR, "cannot write '%s': it is a folder", output->path);
  }
  bn_raise(burnish_context_output(context, output->name, &output->tensor));
  const size_t size = bn_tensor_size(&output->tensor, BURNISH_INTERNAL);
  void *data = bn_allocate_data(arena, size);
  bn_raise(burnish_context_copy_output(context, output->name, data, size, BURNISH_HOST));
  bn_defer(arena, remove_file, (void *)output->staged);
  bn_write_file(output->staged, (bn_bytes[]){bn_npy_header(arena, &output->tensor), {data, size}}, 2, true);
}

// No file is replaced until every output has been written in full.
static void write_results(bn_arena *arena, burnish_context *context, result *results, int count) {
  bn_hold_interrupts();
  for (int i = 0; i < count; i++) stage(arena, context, &results[i]);
  for (int i = 0; i < count; i++) {
    if (rename(results[i].staged, results[i].path)) {
      bn_fail(BURNISH_FILE_ERROR, "cannot write '%s': %s", results[i].path, strerror(errno));
    }
  }
  bn_release_interrupts();
}

void bn_run_command(bn_request *request) {
  bn_arena *arena = request->arena;
  burnish_engine *engine = bn_open_engine(request);
  burnish_context *context = bn_open_context(arena, engine);
  const burnish_tensor *inputs = bn_read_inputs(request, engine);
  for (int i = 0; i < burnish_engine_input_count(engine); i++) {
    const char *name = burnish_engine_input(engine, i)->name;
    if (!inputs[i].dtype) bn_fail(BURNISH_BAD_INPUT, "missing input '%s': add --input %s=FILE.npy", name, name);
    bn_raise(burnish_context_bind_input(context, name, &inputs[i]));
  }
  bn_raise(burnish_context_run(context, NULL));
  bn_raise(burnish_context_synchronize(context));

  const int count = burnish_engine_output_count(engine);
  result *results = BN_NEW(arena, result, count);
  for (int i = 0; i < count; i++) results[i].name = burnish_engine_output(engine, i)->name;
  choose_paths(request, results, count);
  bn_make_folder(request->output_dir);
  write_results(arena, context, results, count);
  for (int i = 0; i < count; i++) {
    printf("%s: %s -> %s\n", bn_printable(arena, results[i].name), bn_format_tensor(arena, &results[i].tensor),
           bn_printable(arena, results[i].path));
  }
}
