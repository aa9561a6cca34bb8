// The `burnish` command. Everything here fails by bn_fail, and lives in the request's arena.
#pragma once

#include <json-c/json.h>

#include "base/files.h"
#include "base/text.h"

typedef struct {
  int profile;
  const char *input, *sizes;
} bn_shape_flag;

// The command line, parsed.
typedef struct {
  bn_arena *arena;
  const char *model, *output, *output_dir, *precision;
  burnish_options *options;
  BN_LIST(bn_shape_flag) shapes;
  BN_LIST(const char *) inputs;  // NAME=FILE
  burnish_log_level log_level;
  bool json, layers;
  double seconds;
  int runs;
} bn_request;

typedef struct {
  const char *name, *summary, *usage;
  void (*run)(bn_request *request);
} bn_command;

// Fills the request and gives the command, or prints the help or the version and gives NULL.
const bn_command *bn_parse_arguments(bn_request *request, int count, char **arguments);

void bn_build_command(bn_request *request);
void bn_run_command(bn_request *request);
void bn_bench_command(bn_request *request);
void bn_inspect_command(bn_request *request);

// ---- model.c

// Loads the request's file if it is an engine, and builds it otherwise.
burnish_engine *bn_open_engine(bn_request *request);
burnish_context *bn_open_context(bn_arena *arena, burnish_engine *engine);
// One tensor for each of the engine's inputs, from the --input files. One that was not given has no type.
burnish_tensor *bn_read_inputs(const bn_request *request, const burnish_engine *engine);
json_object *bn_describe_engine(bn_arena *arena, burnish_engine *engine);
json_object *bn_own_json(bn_arena *arena, json_object *object);

// ---- terminal.c

// Sends the library's log and progress to standard error.
void bn_watch(bn_request *request);
void bn_clear_progress(void);
// Ctrl-C ends the program at once, except between these two calls, while files are being replaced.
void bn_hold_interrupts(void);
void bn_release_interrupts(void);
// The text with control characters spelled out, so that a model's names cannot drive the terminal.
const char *bn_printable(bn_arena *arena, const char *text);
// As in "float32[2, 3]".
const char *bn_format_tensor(bn_arena *arena, const burnish_tensor *tensor);
// As in "1.5 MB".
const char *bn_format_amount(bn_arena *arena, double amount, const char *unit);
void bn_print_json(json_object *object);
// A field of an object. Text is printable.
const char *bn_json_text(bn_arena *arena, json_object *object, const char *key);
double bn_json_number(json_object *object, const char *key);
// The width of a table's column that has `key` as its title.
int bn_json_width(json_object *rows, const char *key);
