// Each kind of bad input through burnish.h alone, where the sanitizers also see any leak or stray access.
#include <stdlib.h>

#include "support.h"

// An ONNX model of operator set 13: y = Relu(x), for x of float32[2].
static const char relu_model[] =
    "\x08\x08\x42\x02\x10\x0d\x3a\x30\x0a\x0c\x0a\x01x\x12\x01y\x22\x04Relu"
    "\x5a\x0f\x0a\x01x\x12\x0a\x0a\x08\x08\x01\x12\x04\x0a\x02\x08\x02"
    "\x62\x0f\x0a\x01y\x12\x0a\x0a\x08\x08\x01\x12\x04\x0a\x02\x08\x02";
enum { RELU_MODEL_SIZE = sizeof relu_model - 1 };

static burnish_status build(const char *path, const void *data, size_t size, burnish_engine **engine) {
  burnish_builder *builder;
  burnish_options *options;
  expect_success(burnish_builder_create(&builder));
  expect_success(burnish_options_create(&options));
  expect_success(burnish_options_set(options, "device", "cpu"));
  burnish_status status =
      path ? burnish_builder_import_onnx_file(builder, path) : burnish_builder_import_onnx(builder, data, size, NULL);
  if (!status) status = burnish_engine_build(builder, options, engine);
  burnish_options_free(options);
  burnish_builder_free(builder);
  return status;
}

static int build_relu(void **state) {
  expect_success(build(NULL, relu_model, RELU_MODEL_SIZE, (burnish_engine **)state));
  return 0;
}

static int free_relu(void **state) {
  burnish_engine_free(*state);
  return 0;
}

static void missing_files(void **state) {
  burnish_engine *engine;
  expect_failure(build("/no/such.onnx", NULL, 0, &engine), BURNISH_FILE_ERROR, "/no/such.onnx");
  expect_failure(burnish_engine_load("/no/such.engine", NULL, &engine), BURNISH_FILE_ERROR, "/no/such.engine");
  expect_failure(burnish_engine_save(*state, "/no/such.engine"), BURNISH_FILE_ERROR, "/no/such.engine");
}

// In a block of its own, so that a read past the end is seen.
static void *prefix(const void *data, size_t size) { return memcpy(malloc(size), data, size); }

static void files_cut_off_anywhere(void **state) {
  burnish_engine *engine;
  for (size_t size = 1; size < RELU_MODEL_SIZE; size++) {
    void *cut = prefix(relu_model, size);
    expect_failure(build(NULL, cut, size, &engine), BURNISH_BAD_MODEL, "ONNX");
    free(cut);
  }
  void *saved;
  size_t whole;
  expect_success(burnish_engine_serialize(*state, &saved, &whole));
  for (size_t size = 8; size < whole; size++) {
    void *cut = prefix(saved, size);
    expect_failure(burnish_engine_deserialize(cut, size, NULL, &engine), BURNISH_BAD_MODEL, "cut");
    free(cut);
  }
  burnish_free(saved);
}

static void foreign_files(void **state __attribute__((unused))) {
  static const char pointer[] = "version https://git-lfs.github.com/spec/v1\n";
  burnish_engine *engine;
  expect_failure(build(NULL, pointer, sizeof pointer - 1, &engine), BURNISH_BAD_MODEL, "Git LFS");
  expect_failure(burnish_engine_deserialize(pointer, sizeof pointer - 1, NULL, &engine), BURNISH_BAD_MODEL, "Git LFS");
}

static void unsupported_operator(void **state __attribute__((unused))) {
  char *model = prefix(relu_model, RELU_MODEL_SIZE);
  *(char *)memchr(model, 'R', RELU_MODEL_SIZE) = 'Z';
  burnish_engine *engine;
  expect_failure(build(NULL, model, RELU_MODEL_SIZE, &engine), BURNISH_UNSUPPORTED, "Zelu");
  free(model);
}

static burnish_status run_with(burnish_context *context, const char *name, burnish_tensor input) {
  burnish_status status = burnish_context_bind_input(context, name, &input);
  return status ? status : burnish_context_run(context, NULL);
}

static void wrong_inputs_leave_the_context_usable(void **state) {
  float x[4] = {-1, 2}, y[2] = {7, 7};
  const burnish_tensor good = {BURNISH_FLOAT32, 1, {2}, x};
  burnish_context *context;
  expect_success(burnish_context_create(*state, &context));
  expect_failure(burnish_context_run(context, NULL), BURNISH_BAD_INPUT, "'x'");
  expect_failure(run_with(context, "z", good), BURNISH_BAD_INPUT, "'z'");
  expect_failure(run_with(context, "x", (burnish_tensor){BURNISH_INT32, 1, {2}, x}), BURNISH_BAD_INPUT, "int32");
  expect_failure(run_with(context, "x", (burnish_tensor){BURNISH_FLOAT32, 1, {3}, x}), BURNISH_BAD_INPUT, "[3]");
  expect_failure(run_with(context, "x", (burnish_tensor){BURNISH_FLOAT32, 2, {2, 2}, x}), BURNISH_BAD_INPUT, "[2, 2]");
  expect_failure(run_with(context, "x", (burnish_tensor){BURNISH_FLOAT32, 1, {2}}), BURNISH_BAD_INPUT, "'x'");
  expect_success(run_with(context, "x", good));
  expect_failure(burnish_context_copy_output(context, "z", y, sizeof y, BURNISH_HOST), BURNISH_BAD_INPUT, "'z'");
  expect_failure(burnish_context_copy_output(context, "y", y, sizeof *y, BURNISH_HOST), BURNISH_BAD_INPUT, "'y'");
  assert_true(y[0] == 7 && y[1] == 7);
  expect_success(burnish_context_copy_output(context, "y", y, sizeof y, BURNISH_HOST));
  assert_true(y[0] == 0 && y[1] == 2);
  burnish_context_free(context);
}

int main(void) {
  const struct CMUnitTest tests[] = {
      cmocka_unit_test(missing_files),
      cmocka_unit_test(files_cut_off_anywhere),
      cmocka_unit_test(foreign_files),
      cmocka_unit_test(unsupported_operator),
      cmocka_unit_test(wrong_inputs_leave_the_context_usable),
  };
  return cmocka_run_group_tests(tests, build_relu, free_relu);
}
