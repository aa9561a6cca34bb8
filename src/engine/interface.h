// An engine's inputs and outputs, the symbols that their varying sizes are, and the ranges of those.
#pragma once

#include "engine/options.h"
#include "ops/model.h"

typedef struct {
  burnish_port port;
  int symbols[BN_MAX_RANK];  // for each axis, or -1 where the size is fixed
} bn_input_port;

typedef struct {
  int input_count, output_count, symbol_count, profile_count;
  bn_input_port *inputs;
  burnish_port *outputs;
  bn_table input_names, output_names;  // to the ports
  const char **symbol_names;
  bn_range **profiles;  // by profile and symbol; all -1 where the symbol has no range. There is always one profile
} bn_interface;

// Checks the shape options against the model's inputs. The outputs are left to bn_describe_outputs.
bn_interface *bn_make_interface(bn_arena *arena, const bn_model *model, const burnish_options *options);
// Lowers the model with each symbol in its range. With `aliases`, a symbol is claimed equal to the earlier one that
// it names there, which then stands for both.
void bn_lower_for(bn_graph *graph, const bn_model *model, const bn_interface *interface, const bn_range *ranges,
                  const int *aliases);

// Checks one input against what the model declares, and gives its bytes.
size_t bn_check_input(const bn_input_port *input, const burnish_tensor *tensor);
// The symbols' values for these inputs, which must agree on those that they share.
void bn_read_symbols(const bn_interface *interface, const burnish_tensor *inputs, int64_t *symbols);
// The first profile that holds these values. Fails, naming the input, if there is none.
int bn_find_profile(const bn_interface *interface, const int64_t *symbols);
// As in "x [1, 3], y [2]".
const char *bn_format_inputs(bn_arena *arena, const bn_interface *interface, const int64_t *symbols);
