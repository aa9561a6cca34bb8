#include <errno.h>
#include <stdio.h>
#include <string.h>

#include "cli/cli.h"

enum { BAD_INPUT = 1, BAD_USAGE = 2 };

typedef struct {
  int count;
  char **arguments;
  int failure;  // the exit status if the present step fails
} invocation;

static void perform(bn_arena *arena, void *argument) {
  invocation *call = argument;
  bn_request request = {.arena = arena};
  const bn_command *command = bn_parse_arguments(&request, call->count, call->arguments);
  call->failure = BAD_INPUT;
  if (command) {
    bn_watch(&request);
    command->run(&request);
  }
  if (fflush(stdout) || ferror(stdout)) bn_fail(BURNISH_FILE_ERROR, "cannot write the output: %s", strerror(errno));
}

static void print_failure(bn_arena *arena, void *status) {
  fprintf(stderr, "burnish: %s\n", bn_printable(arena, burnish_status_message(status)));
}

int main(int count, char **arguments) {
  invocation call = {count, arguments, BAD_USAGE};
  burnish_status status = bn_try_with_arena(perform, &call);
  if (!status) return 0;
  bn_clear_progress();
  burnish_status_free(bn_try_with_arena(print_failure, status));
  burnish_status_free(status);
  if (call.failure == BAD_USAGE) fputs("Try 'burnish --help'.\n", stderr);
  return call.failure;
}
